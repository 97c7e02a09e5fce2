use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use shardwell_store::{
    Key, Namespace, NodeId, Pin, Touch,
    catalog::{Catalog, Command, Cursor, Freed, Interest, Mode, Put, Removal},
    limits::MAX_REQUEST_KEYS,
    namespace,
};

use crate::{Fixture, restore};

type Index = BTreeMap<Key, (u64, Vec<NodeId>)>;

struct Reader {
    interest: Interest,
    cursor: Option<Cursor>,
    index: Index,
    resets: usize,
}

impl Reader {
    fn new(space: Option<&str>, prefix: &str) -> Self {
        let interest = Interest {
            namespace: space.map(|name| name.parse().unwrap()),
            prefix: prefix.into(),
            lists: true,
        };
        Self { interest, cursor: None, index: Index::new(), resets: 0 }
    }

    /// Returns whether there is more.
    fn read(&mut self, catalog: &Catalog) -> bool {
        let page = catalog.events(&self.interest, self.cursor.as_ref()).unwrap();
        if page.resets {
            (self.index, self.resets) = (Index::new(), self.resets + 1);
        }
        for event in page.events {
            let values =
                [event.old, event.new].map(|value| value.map(|value| (value.version, value.nodes.to_vec())));
            assert!(
                values
                    .iter()
                    .flatten()
                    .flat_map(|(_, nodes)| nodes)
                    .all(|node| page.nodes.contains_key(node))
            );
            let [old, new] = values;
            assert_eq!(self.index.remove(&event.key), old);
            self.index.extend(new.map(|new| (event.key, new)));
        }
        self.cursor = Some(page.cursor);
        page.has_more
    }

    fn check(&mut self, catalog: &Catalog) {
        while self.read(catalog) {}
        let mut expected = Index::new();
        for space in ["default", "team"].map(|name| name.parse::<Namespace>().unwrap()) {
            let prefix = space.add_to_prefix(&self.interest.prefix);
            let is_followed = self.interest.namespace.as_ref().is_none_or(|followed| *followed == space);
            for (key, _) in catalog.list(prefix.as_bytes(), None).filter(|_| is_followed) {
                let found =
                    catalog.lookup(&[key.into()], Touch::Peek, 0, 0).next().unwrap().unwrap().unwrap();
                let nodes = BTreeSet::from_iter(found.extents().map(|extent| extent.node));
                expected.insert(key.into(), (found.version, Vec::from_iter(nodes)));
            }
        }
        assert_eq!(self.index, expected);
    }
}

fn key_in(space: &str, name: impl ToString) -> Key {
    space.parse::<Namespace>().unwrap().add_namespace(name.to_string().into())
}

#[test]
fn readers_hold_what_the_catalog_does_however_seldom_they_read() {
    let mut resets = BTreeMap::new();
    for (seed, limit) in (0..40).zip([6, 1000].into_iter().cycle()) {
        let (rng, mut fixture) = (&mut Rng::with_seed(seed), Fixture::new(3));
        fixture.store(&["before the feed"], &[0], Pin::None);
        fixture.apply(Command::KeepEvents { nonce: rng.u32(..), limit });
        let mut readers =
            [Reader::new(None, ""), Reader::new(Some("default"), ""), Reader::new(Some("team"), "1")];
        let mut members = vec![0, 1, 2];
        for _ in 0..200 {
            let key = key_in(["default", "team"][rng.usize(..2)], rng.u8(..14));
            rng.shuffle(&mut members);
            match rng.u8(..20) {
                0 => {
                    fixture.expire(std::mem::replace(&mut members[0], fixture.nodes.len()));
                    fixture.join();
                }
                1..6 => {
                    let only_on = rng.bool().then(|| fixture.nodes[members[0]]);
                    let (request, removals) =
                        (fixture.request(), vec![Removal { key, spare: false, only_on }]);
                    fixture.apply(Command::Remove { request, removals });
                }
                6..10 => readers[rng.usize(..3)].check(&fixture.catalog),
                _ => {
                    let put = fixture.new_put(key, &members[..rng.usize(1..3)], Pin::None);
                    fixture.commit(vec![Put {
                        mode: if rng.bool() { Mode::Replace } else { Mode::Create },
                        ..put
                    }]);
                }
            }
        }
        *resets.entry(limit).or_insert(0) += readers.iter().map(|reader| reader.resets - 1).sum::<usize>();
    }
    assert!(resets[&6] > 100 && resets[&1000] == 0, "{resets:?}");
}

#[test]
fn a_listing_outlasts_the_history() {
    let (rng, mut fixture, keys) = (&mut Rng::with_seed(0), Fixture::new(1), 3 * MAX_REQUEST_KEYS);
    let replace = |fixture: &mut Fixture, names: Vec<usize>| {
        let put =
            |name| Put { mode: Mode::Replace, ..fixture.new_put(key_in("team", name), &[0], Pin::None) };
        let (puts, request) = (names.into_iter().map(put).collect(), fixture.request());
        fixture.catalog.apply(Command::Put { request, puts, max_keys: u64::MAX }, &mut Freed::new());
    };
    replace(&mut fixture, (0..keys).collect());
    fixture.apply(Command::KeepEvents { nonce: 0, limit: 100 });
    let (mut reader, mut pages) = (Reader::new(Some("team"), ""), 0);
    while reader.read(&fixture.catalog) {
        replace(&mut fixture, (0..90).map(|_| rng.usize(..keys + 1000)).collect());
        pages += 1;
    }
    reader.check(&fixture.catalog);
    assert_eq!((pages, reader.resets), (3, 1));
    assert!(reader.index.keys().all(|key| namespace::split(key.as_bytes()).0 == b"team"));
}

#[test]
fn numbers_outlast_a_snapshot_and_belong_to_one_cluster() {
    let mut fixture = Fixture::new(1);
    fixture.apply(Command::KeepEvents { nonce: 7, limit: 100 });
    let [mut ahead, mut behind] = [(); 2].map(|()| Reader::new(None, ""));
    behind.check(&fixture.catalog);
    fixture.store(&["a", "b"], &[0], Pin::None);
    ahead.check(&fixture.catalog);

    fixture.catalog = restore(&fixture.catalog, 1);
    fixture.apply(Command::KeepEvents { nonce: 8, limit: 50 });
    fixture.store(&["c"], &[0], Pin::None);
    [&mut ahead, &mut behind].into_iter().for_each(|reader| reader.check(&fixture.catalog));
    assert_eq!((ahead.resets, behind.resets), (1, 2));

    let mut other = Fixture::new(1);
    other.apply(Command::KeepEvents { nonce: 9, limit: 100 });
    other.store(&["w", "x", "y", "z"], &[0], Pin::None);
    ahead.check(&other.catalog);
    assert_eq!(ahead.resets, 2);
}

#[test]
fn long_keys_shorten_the_history() {
    let (mut fixture, mut reader) = (Fixture::new(1), Reader::new(None, ""));
    fixture.apply(Command::KeepEvents { nonce: 0, limit: 100 });
    reader.check(&fixture.catalog);
    fixture.store(&[&"a".repeat(100_000)], &[0], Pin::None);
    reader.check(&fixture.catalog);
    assert_eq!(reader.resets, 1);
    fixture.store(&[&"b".repeat(100_000), "c"], &[0], Pin::None);
    reader.check(&fixture.catalog);
    assert_eq!(reader.resets, 2);
}
