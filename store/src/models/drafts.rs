//! How ranks come together in a draft, and how a draft ends.

use std::collections::{BTreeMap, BTreeSet};

use super::{Attempt, Entrant, Failure, Models, Provenance, State, Terms, Version};
use crate::{
    Millis, Ticket, WriterId,
    limits::{MAX_NAME_BYTES, MAX_VERSIONS},
};

const ALREADY_PUBLISHED: &str = "it is already published";

impl Models {
    /// Each draft that lacks ranks of the run that published last, with those ranks and their writers of then.
    pub fn expected_ranks(&self) -> impl Iterator<Item = (u64, Vec<(u32, WriterId)>)> {
        let gathering = self.versions.iter().filter(|(_, version)| version.state == State::Draft);
        gathering.filter(|(_, draft)| draft.ranks.len() < draft.terms.ranks as usize).filter_map(
            |(id, draft)| {
                let writers = &self.latest(&draft.terms.model)?.provenance.as_ref()?.writers;
                let is_back =
                    |(rank, (holder, _)): (&u32, &(Ticket, _))| writers[*rank as usize] == holder.writer;
                let is_same_run =
                    writers.len() == draft.terms.ranks as usize && draft.ranks.iter().any(is_back);
                let absent =
                    (0..).zip(writers.iter().copied()).filter(|(rank, _)| !draft.ranks.contains_key(rank));
                is_same_run.then(|| (*id, absent.collect()))
            },
        )
    }

    /// The failed drafts that are kept for ranks yet to come, each with how long those may take.
    pub fn unheard_failures(&self) -> impl Iterator<Item = (u64, Millis)> {
        let unheard = self.versions.iter().filter(|(_, version)| version.awaits_ranks());
        unheard.filter_map(|(id, version)| Some((*id, version.provenance.as_ref()?.wait)))
    }

    pub(super) fn enlist(&mut self, terms: Terms, rank: u32, holder: Ticket) -> Result<u64, String> {
        terms.check(rank)?;
        let mut current = None;
        for (id, version) in self.of_step(&terms) {
            match (&version.state, version.ranks.get(&rank)) {
                (_, Some((known, _))) if *known == holder => return Ok(id),
                (State::Published { .. }, _) => current = Some(Err(ALREADY_PUBLISHED)),
                (State::Draft, known) => current = Some(Ok((id, known.is_none() && version.terms == terms))),
                _ => {}
            }
        }
        let id = match current.transpose()? {
            Some((id, true)) => id,
            stale => self.replace(stale.map(|(id, _)| id))?,
        };
        self.seat(id, terms, rank, holder);
        Ok(id)
    }

    /// `None` while the rank should stay out.
    pub(super) fn enter(
        &mut self,
        terms: Terms,
        rank: u32,
        holder: Ticket,
        entrant: &Entrant,
    ) -> Result<Option<u64>, String> {
        terms.check(rank)?;
        entrant.run.as_deref().map_or(Ok(()), super::check_run)?;
        let holds = |version: &Version| version.ranks.get(&rank).is_some_and(|(known, _)| *known == holder);
        if let Some((id, _)) = self.of_step(&terms).find(|(_, version)| holds(version)) {
            return Ok(Some(id));
        }
        if let Some(failed) = self.tell_of_failure(&terms, rank, holder, entrant) {
            return Ok(Some(failed));
        }
        self.check_replaceable(&terms, entrant)?;
        let Some(id) = self.choose_draft(&terms, rank, entrant)? else { return Ok(None) };
        self.seat(id, terms, rank, holder)
            .provenance
            .get_or_insert_with(|| Provenance::of(entrant))
            .add(entrant);
        Ok(Some(id))
    }

    pub(super) fn report(&mut self, id: u64, mut failure: Failure) {
        let Some(draft) = self.draft(id) else { return };
        failure.cause.truncate(failure.cause.floor_char_boundary(MAX_NAME_BYTES));
        let told = BTreeSet::from_iter(draft.ranks.keys().copied().chain([failure.rank]));
        let (model, is_unheard) = (draft.terms.model.clone(), told.len() < draft.terms.ranks as usize);
        draft.state = State::Reported(failure);
        // A rank's absence fails one step. After that the others wait for its successor.
        self.forget_ranks(&model);
        if let Some(provenance) = self.versions.get_mut(&id).and_then(|failed| failed.provenance.as_mut()) {
            provenance.told = is_unheard.then_some(told);
        }
    }

    pub(super) fn publish(&mut self, id: u64, tensors: u64, bytes: u64) {
        let order = self.revision;
        let Some(draft) = self.draft(id).filter(|draft| draft.summary(id).finished == draft.terms.ranks)
        else {
            return;
        };
        let (terms, has_entrants) = (draft.terms.clone(), draft.provenance.is_some());
        if !self.seal(id) {
            return;
        }
        let earlier = self.of_model(&terms.model).filter(|(_, version)| version.state.order().is_some());
        let peak = earlier.map(|(id, version)| version.terms.step.max(version.summary(id).peak)).max();
        if has_entrants {
            self.clear_the_way(id, &terms);
        }
        self.forget_ranks(&terms.model);
        let Some(draft) = self.draft(id) else { return };
        draft.state = State::Published { order, tensors, bytes };
        if let Some(provenance) = &mut draft.provenance {
            provenance.peak = peak.unwrap_or(0);
            provenance.writers = draft.ranks.values().map(|(holder, _)| holder.writer).collect();
        }
        let by_order =
            self.of_model(&terms.model).filter_map(|(id, version)| Some((version.state.order()?, id)));
        for (_, old) in BTreeSet::from_iter(by_order).into_iter().rev().skip(terms.keep as usize) {
            self.retire(old);
        }
    }

    /// Ends the other versions of a step. If one is published, the trainer has gone back, so its later steps end too.
    fn clear_the_way(&mut self, id: u64, terms: &Terms) {
        let goes_back = self.of_step(terms).any(|(_, version)| version.is_published());
        let is_in_the_way = |version: &Version| {
            version.terms.step == terms.step
                || (goes_back && version.terms.step > terms.step && version.state.order().is_some())
        };
        let others =
            self.of_model(&terms.model).filter(|(other, version)| *other != id && is_in_the_way(version));
        for other in Vec::from_iter(others.map(|(other, _)| other)) {
            match self.draft(other) {
                Some(draft) => draft.state = State::Superseded,
                None => self.retire(other),
            }
        }
    }

    /// A trainer may go back to any step but the one that it has just published.
    fn check_replaceable(&self, terms: &Terms, entrant: &Entrant) -> Result<(), String> {
        let Some((_, published)) = self.of_step(terms).find(|(_, version)| version.is_published()) else {
            return Ok(());
        };
        let is_latest = self.latest(&terms.model).is_some_and(|latest| std::ptr::eq(latest, published));
        let is_later_run = entrant.attempt != Attempt::Restarted
            && published.provenance.as_ref().is_some_and(|provenance| provenance.precedes(entrant));
        if is_latest && !is_later_run { Err(ALREADY_PUBLISHED.into()) } else { Ok(()) }
    }

    fn choose_draft(&mut self, terms: &Terms, rank: u32, entrant: &Entrant) -> Result<Option<u64>, String> {
        let is_own = |draft: &Version| {
            draft.provenance.as_ref().is_none_or(|of| of.is_named_like(entrant) != Some(false))
        };
        let own = self.of_step(terms).filter(|(_, version)| version.state == State::Draft && is_own(version));
        let Some((id, draft)) = own.last() else { return self.replace(None).map(Some) };
        let (is_taken, provenance) = (draft.ranks.contains_key(&rank), draft.provenance.as_ref());
        match entrant.attempt {
            Attempt::Restarted if is_taken || provenance.is_some_and(|of| of.may_be_newer_than(entrant)) => {
                Err("another run has begun it since, or another process has the same rank".into())
            }
            Attempt::Restarted if draft.terms != *terms => {
                let cause = "it gives another `ranks` or `keep` than other ranks";
                self.report(id, Failure { rank, cause: cause.into() });
                Err(format!("rank {rank}: {cause}"))
            }
            _ if is_taken || draft.terms != *terms => self.replace(Some(id)).map(Some),
            Attempt::First if provenance.is_some_and(|of| of.may_be_older_than(entrant)) => Ok(None),
            _ => Ok(Some(id)),
        }
    }

    /// The failed draft that the rank would have joined. A rank that knows of it already is trying again, which ends it.
    fn tell_of_failure(
        &mut self,
        terms: &Terms,
        rank: u32,
        holder: Ticket,
        entrant: &Entrant,
    ) -> Option<u64> {
        let (id, failed) = self
            .versions
            .iter_mut()
            .find(|(_, version)| version.awaits_ranks() && version.terms == *terms)?;
        let provenance = failed.provenance.as_mut().filter(|provenance| !provenance.precedes(entrant))?;
        let told = provenance.told.as_mut()?;
        let is_news = told.insert(rank);
        if !is_news || told.len() >= terms.ranks as usize {
            provenance.told = None;
        }
        is_news.then(|| failed.ranks.insert(rank, (holder, None))).map(|_| *id)
    }

    /// Stops expecting a model's ranks, and keeping a failure for them.
    fn forget_ranks(&mut self, model: &str) {
        let versions = self.versions.values_mut().filter(|version| version.terms.model == model);
        for provenance in versions.filter_map(|version| version.provenance.as_mut()) {
            (provenance.writers, provenance.told) = (Vec::new(), None);
        }
    }

    /// The id for a new draft, which takes the place of `stale`.
    fn replace(&mut self, stale: Option<u64>) -> Result<u64, String> {
        if self.versions.len() >= MAX_VERSIONS {
            return Err(format!("the cluster has {MAX_VERSIONS} versions, which is the limit"));
        }
        if let Some(stale) = stale.and_then(|id| self.draft(id)) {
            stale.state = State::Superseded;
        }
        Ok(self.revision)
    }

    fn seat(&mut self, id: u64, terms: Terms, rank: u32, holder: Ticket) -> &mut Version {
        let (ranks, readers) = (BTreeMap::new(), BTreeSet::new());
        let blank = Version { terms, state: State::Draft, ranks, readers, provenance: None, reliance: None };
        let draft = self.versions.entry(id).or_insert(blank);
        draft.ranks.insert(rank, (holder, None));
        draft
    }

    fn of_step<'a>(&'a self, terms: &'a Terms) -> impl Iterator<Item = (u64, &'a Version)> {
        self.of_model(&terms.model).filter(|(_, version)| version.terms.step == terms.step)
    }

    fn latest<'a>(&'a self, model: &'a str) -> Option<&'a Version> {
        let published =
            self.of_model(model).map(|(_, version)| version).filter(|version| version.is_published());
        published.max_by_key(|version| version.state.order())
    }
}
