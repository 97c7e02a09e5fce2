//! Keeps an index from the catalog's events, as a router does. It saves the index with its position, so a restart of its
//! host goes on from there.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc, time::Duration};

use shardwell::{Client, Event, EventKind, EventOptions, Key, Location};
use shardwell_store::{Touch, catalog::Catalog, models, namespace};

use crate::{history::Record, watcher::all_keys};

/// By namespace and key: the version, and the names of its nodes.
type Index = BTreeMap<(String, Key), (u64, Vec<String>)>;

/// What outlasts the hosts.
#[derive(Default)]
pub struct Subscribers {
    saved: RefCell<BTreeMap<String, (Index, Option<u64>)>>,
    /// Whoever reads a number, and from whichever master, must find the same event.
    numbered: RefCell<BTreeMap<u64, Event>>,
}

fn names(locations: &[Location]) -> Vec<String> {
    locations.iter().map(|location| location.node.to_string()).collect()
}

impl Subscribers {
    pub async fn follow_forever(&self, host: &str, client: &Client, record: &Arc<Record>) {
        let mut options = EventOptions::default();
        options.after = self.saved.borrow_mut().entry(host.into()).or_default().1;
        options.all_namespaces = true;
        record.count("subscribers resumed", options.after.is_some().into());
        let mut feed = client.events(options).expect("the options are valid");
        loop {
            let Ok(events) = feed.poll(Duration::from_secs(1)).await else { continue };
            let mut saved = self.saved.borrow_mut();
            let (index, position) = saved.get_mut(host).expect("it was inserted");
            for event in events {
                record
                    .count("lists again", usize::from(event.kind == EventKind::Reset && position.is_some()));
                record.count("moves heard", usize::from(event.kind == EventKind::Moved));
                if let Err(fault) = self.apply(index, *position, &event) {
                    record.violation(format!("{host} read {event:?}, but {fault}"));
                }
            }
            *position = feed.position();
        }
    }

    fn apply(&self, index: &mut Index, position: Option<u64>, event: &Event) -> Result<(), String> {
        if let Some(number) = event.number {
            let mut numbered = self.numbered.borrow_mut();
            let first = numbered.entry(number).or_insert_with(|| event.clone());
            if first != event || position >= Some(number) {
                return Err(format!("it was at {position:?}, and that number was {first:?}"));
            }
        }
        let key = (event.namespace.clone(), event.key.clone());
        let known = match event.kind {
            EventKind::Reset => {
                index.clear();
                return Ok(());
            }
            EventKind::Removed => index.remove(&key),
            _ => index.insert(key, (event.version, names(&event.locations))),
        };
        let is_same_value = known.as_ref().is_some_and(|(version, _)| *version == event.version);
        let places = known.clone().map(|(_, nodes)| nodes).unwrap_or_default();
        match is_same_value == (event.kind != EventKind::Stored) && places == names(&event.previous) {
            true => Ok(()),
            false => Err(format!("its index had {known:?}")),
        }
    }

    /// Every subscriber's index is what lookups give.
    pub fn agree_with(&self, catalog: &Catalog) -> Result<(), String> {
        let mut keys = all_keys(catalog);
        keys.retain(|key| models::parse_key(key.as_bytes()).is_none());
        let mut truth = Index::new();
        for (key, found) in keys.iter().zip(catalog.lookup(&keys, Touch::Peek, 0, 0).flatten()) {
            let Some(found) = found.filter(|found| found.is_complete()) else { continue };
            let nodes = std::collections::BTreeSet::from_iter(found.extents().map(|extent| extent.node));
            let nodes = nodes.into_iter().filter_map(|node| Some(catalog.info(node)?.name.clone()));
            let (space, key) = namespace::split(key.as_bytes());
            let space =
                if space.is_empty() { "default".into() } else { String::from_utf8_lossy(space).into() };
            truth.insert((space, key.into()), (found.version, nodes.collect()));
        }
        match self.saved.borrow().iter().find(|(_, (index, _))| *index != truth) {
            Some((host, (index, _))) => {
                Err(format!("{host} has the index {index:?}, and the catalog {truth:?}"))
            }
            None => Ok(()),
        }
    }
}
