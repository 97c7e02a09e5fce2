//! The limits on each namespace's bytes, and on the number of keys.

use std::{borrow::Borrow, collections::BTreeMap};

use super::{Account, Catalog, Outcome, Put};
use crate::{
    Entry, Namespace,
    eviction::{Scope, shelter},
    limits::MAX_NAMESPACES,
    namespace,
};

/// What a batch of puts would add to one limited scope.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Demand {
    pub scope: Scope,
    pub limit: u64,
    pub used: u64,
    pub smallest: u64,
    pub total: u64,
}

impl Catalog {
    pub fn account(&self, namespace: &Namespace) -> Account {
        self.account_of(namespace.borrow())
    }

    /// Those with keys or a quota.
    pub fn namespaces(&self) -> Vec<(Namespace, Account, Option<u64>)> {
        let named = self.index.accounts.keys().filter_map(|name| str::from_utf8(name).ok()?.parse().ok());
        let mut quotas: BTreeMap<_, _> = named.take(MAX_NAMESPACES).map(|name| (name, None)).collect();
        quotas.extend(self.quotas.iter().map(|(name, quota)| (name.clone(), Some(*quota))));
        quotas.into_iter().map(|(name, quota)| (name.clone(), self.account(&name), quota)).collect()
    }

    /// A batch comes from one client, and so is of one namespace. Far from any limit, totals are overestimated.
    pub fn demands(&self, puts: &[Put], max_keys: u64) -> Vec<Demand> {
        let old = |put: &Put| self.index.get(put.key.as_bytes());
        let mut keys = Demand {
            scope: Scope::Keys,
            limit: max_keys,
            used: self.key_count(),
            smallest: 1,
            total: puts.len() as u64,
        };
        if keys.used + keys.total > max_keys / 2 {
            keys.total = puts.iter().filter(|put| old(put).is_none()).count() as u64;
        }
        let quota =
            puts.first().and_then(|put| self.quotas.get_key_value(namespace::split(put.key.as_bytes()).0));
        let bytes = quota.map(|(name, &limit)| {
            let growth =
                |put: &Put| match old(put).filter(|old| !put.object.policy.shard && self.survives(old)) {
                    Some(old) if put.mode.replaces() => put.object.charge().saturating_sub(old.charge()),
                    Some(_) => 0,
                    None => put.object.charge(),
                };
            let growths: Vec<_> =
                puts.iter().map(growth).filter(|growth| (1..=limit).contains(growth)).collect();
            Demand {
                scope: Scope::Namespace(name.clone()),
                limit,
                used: self.account(name).bytes,
                smallest: growths.iter().copied().min().unwrap_or(0),
                total: growths.iter().sum(),
            }
        });
        bytes.into_iter().chain([keys]).filter(|demand| demand.total > 0).collect()
    }

    /// 0 outside a quota.
    pub(crate) fn shelter(&self, key: &[u8]) -> u8 {
        if self.quotas.is_empty() {
            return 0;
        }
        let name = namespace::split(key).0;
        self.quotas.get(name).map_or(0, |quota| shelter(self.account_of(name).bytes, *quota))
    }

    pub(crate) fn quotas(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.quotas.iter().map(|(name, quota)| (name.borrow(), *quota))
    }

    /// The bytes of each namespace that has hard-pinned keys.
    pub(crate) fn hard_pinned(&self) -> &BTreeMap<Box<[u8]>, u64> {
        &self.index.hard_pinned
    }

    pub(super) fn set_quota(&mut self, namespace: Namespace, quota: Option<u64>) -> Outcome {
        self.quotas.remove::<Namespace>(&namespace);
        if self.quotas.len() >= MAX_NAMESPACES && quota.is_some() {
            return Outcome::TooManyParts;
        }
        self.quotas.extend(quota.map(|quota| (namespace, quota)));
        Outcome::Done
    }

    /// Whether a key may come to weigh `charge`.
    pub(super) fn check_limits(
        &self,
        key: &[u8],
        old: Option<&Entry>,
        charge: u64,
        max_keys: u64,
    ) -> Result<(), Outcome> {
        if old.is_none() && self.key_count() >= max_keys {
            return Err(Outcome::TooManyKeys);
        }
        self.check_quota(key, charge.saturating_sub(old.map_or(0, |old| old.charge())))
    }

    pub(super) fn check_quota(&self, key: &[u8], growth: u64) -> Result<(), Outcome> {
        let name = namespace::split(key).0;
        match self.quotas.get(name) {
            Some(quota) if growth > quota.saturating_sub(self.account_of(name).bytes) => {
                Err(Outcome::OverQuota)
            }
            _ => Ok(()),
        }
    }

    fn account_of(&self, name: &[u8]) -> Account {
        self.index.accounts.get(name).copied().unwrap_or_default()
    }
}
