use shardwell_store::{
    Key, Namespace, Pin,
    catalog::{Command, Mode, Outcome, Put},
    eviction::{Choice, Scope},
    namespace::strip_namespace,
};

use crate::{Fixture, SIZE, keys_of};

fn named(name: &str) -> Namespace {
    name.parse().unwrap()
}

impl Fixture {
    fn put_in(&mut self, namespace: &str, key: &[u8], mode: Mode) -> Outcome {
        let put = Put {
            mode,
            ..self.new_put(named(namespace).add_namespace(key.into()).as_bytes(), &[0], Pin::None)
        };
        self.commit(vec![put])[0]
    }

    fn victims_in(&self, scope: Scope, amount: u64) -> Vec<Key> {
        let (Choice::Evict(victims), _) = self.choose_in(scope, amount, None, 0) else { return Vec::new() };
        keys_of(&victims).into_iter().map(strip_namespace).collect()
    }
}

#[test]
fn each_namespace_lists_and_evicts_only_its_own() {
    let mut fixture = Fixture::new(1);
    let own = |name: &str| {
        [b"a", &b"\xffspacf"[..], b"\xff\xff"].map(|key| Key::from([key, name.as_bytes()].concat()))
    };
    for name in ["", "a", "ab", "b"] {
        own(name)
            .iter()
            .for_each(|key| assert_eq!(fixture.put_in(name, key.as_bytes(), Mode::Create), Outcome::Done));
    }
    for name in ["", "a", "ab", "b"] {
        let list = |prefix: &[u8]| {
            let prefix = named(name).add_to_prefix(&prefix.into());
            Vec::from_iter(
                fixture.catalog.list(prefix.as_bytes(), None).map(|(key, _)| strip_namespace(key.into())),
            )
        };
        assert_eq!((list(b""), list(b"\xff")), (own(name).to_vec(), own(name)[1..].to_vec()));
        assert_eq!(fixture.victims_in(Scope::Namespace(named(name)), 3 * SIZE), own(name));
        assert_eq!(fixture.victims_in(Scope::Namespace(named(name)), 4 * SIZE), []);
    }
}

#[test]
fn a_quota_limits_growth_and_shelters_what_is_within_it() {
    let mut fixture = Fixture::new(1);
    fixture.apply(Command::SetQuota(named("full"), Some(2 * SIZE)));
    fixture.apply(Command::SetQuota(named("roomy"), Some(8 * SIZE)));
    let puts = [("roomy", b"r"), ("full", b"1"), ("full", b"2"), ("full", b"3"), ("free", b"f")];
    let outcomes = puts.map(|(namespace, key)| fixture.put_in(namespace, key, Mode::Create));
    assert_eq!(outcomes, [Outcome::Done, Outcome::Done, Outcome::Done, Outcome::OverQuota, Outcome::Done]);
    assert_eq!(fixture.put_in("full", b"2", Mode::Replace), Outcome::Done);
    assert_eq!(
        fixture.victims_in(Scope::Node(fixture.nodes[0]), 4 * SIZE),
        ["f", "1", "2", "r"].map(Key::from)
    );
}

#[test]
fn the_cap_refuses_only_new_keys() {
    let mut fixture = Fixture::new(1);
    fixture.max_keys = 1;
    let puts = [(b"a", Mode::Create), (b"b", Mode::Create), (b"a", Mode::Replace)];
    assert_eq!(
        puts.map(|(key, mode)| fixture.put_in("", key, mode)),
        [Outcome::Done, Outcome::TooManyKeys, Outcome::Done]
    );
    assert_eq!(fixture.freed.len(), 2);
}
