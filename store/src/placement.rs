//! Chooses the nodes for a new replica.

use std::collections::BTreeSet;

use crate::{Medium, NodeInfo, allocator::ALIGNMENT};

/// What is kept free, so that most puts need not wait.
pub fn headroom(capacity: u64) -> u64 {
    capacity / 50
}

/// A node as one writer sees it.
#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub name: &'a str,
    pub domain: &'a str,
    pub machine: Option<&'a str>,
    pub capacity: u64,
    /// The writer's latest estimate.
    pub free: u64,
    /// Whether the writer can map its memory.
    pub near: bool,
    /// Whether it takes the writes of its host even when it is full, as [`Turnover`](crate::turnover::Turnover) decides.
    pub keeps_own_writes: bool,
    /// Whether it has far more than its share of the network's traffic, as [`Load`](crate::load::Load) decides.
    pub is_busy: bool,
    pub suspect: bool,
    pub medium: Medium,
    /// As in [`NodeInfo`].
    pub process: u64,
}

impl<'a> Candidate<'a> {
    /// One that is not near.
    pub fn new(info: &'a NodeInfo, free: u64, suspect: bool) -> Self {
        let NodeInfo { ref name, ref domain, capacity, medium, process, .. } = *info;
        Self {
            name,
            domain,
            machine: info.machine(),
            capacity,
            free,
            near: false,
            keeps_own_writes: false,
            is_busy: false,
            suspect,
            medium,
            process,
        }
    }

    /// A node that only has its headroom left counts as full, or a near one would take every object and evict while the
    /// rest of the cluster kept stale data.
    pub fn has_room_for(&self, size: u64) -> bool {
        self.free >= size + 2 * headroom(self.capacity)
    }
}

/// The replica to be placed. Nodes are named by their position among the candidates.
#[derive(Debug, Clone, Copy)]
pub struct PlacementRequest<'a> {
    pub size: u64,
    pub preferred: &'a [String],
    /// Nodes that hold another replica of the object.
    pub holders: &'a [usize],
    /// Nodes that have refused it.
    pub refused: &'a [usize],
    /// Whether it belongs in GPU memory. It goes to the other kind only if no node of its own will do.
    pub gpu: bool,
}

impl PlacementRequest<'_> {
    fn admits(&self, candidates: &[Candidate<'_>], position: usize) -> bool {
        let Candidate { medium, process, .. } = candidates[position];
        medium != Medium::Disk && self.holders.iter().all(|holder| candidates[*holder].process != process)
    }
}

/// The best node that is large enough, or `None`. `seed` spreads objects over equally good ones.
pub fn choose(candidates: &[Candidate<'_>], request: &PlacementRequest<'_>, seed: u64) -> Option<usize> {
    let rank = |node: &Candidate<'_>| {
        let roomy = node.has_room_for(request.size);
        let preference = request.preferred.iter().position(|name| name == node.name);
        let holders = || request.holders.iter().map(|&holder| &candidates[holder]);
        // Containers on one machine have addresses of their own, and so by default domains of their own.
        let shares_machine = node.machine.is_some() && holders().any(|holder| holder.machine == node.machine);
        let shares_domain = holders().any(|holder| holder.domain == node.domain);
        (
            node.suspect,
            preference.unwrap_or(usize::MAX),
            (node.medium == Medium::Gpu) != request.gpu,
            (shares_machine, shares_domain),
            !roomy,
            !(node.near && (roomy || node.keeps_own_writes)),
            node.free < request.size,
            node.is_busy,
        )
    };
    let eligible = || {
        let open =
            |position: &usize| request.admits(candidates, *position) && !request.refused.contains(position);
        candidates
            .iter()
            .enumerate()
            .filter(move |(position, node)| open(position) && node.capacity >= request.size)
    };
    let best = eligible().map(|(_, node)| rank(node)).min()?;
    let full = best.4;
    let weighted = || {
        let tied = eligible().filter(|(_, node)| rank(node) == best);
        tied.map(|(position, node)| (position, if full { node.capacity } else { node.free }.max(1)))
    };
    let mut point = seed % weighted().map(|(_, weight)| weight).sum::<u64>();
    let lands = |(_, weight): &(usize, u64)| point.checked_sub(*weight).map(|rest| point = rest).is_none();
    weighted().find(lands).map(|(position, _)| position)
}

/// The fewest nodes in a shortlist. It is as many as an object can have replicas.
pub const SHORTLIST: usize = 16;

/// A few nodes among which [`choose`] does about as well as among all: the near and the preferred ones, and for each kind
/// of memory the best at random, and the best of other machines and domains. Their headroom is enough for `bytes`.
pub fn shortlist(
    candidates: &[Candidate<'_>],
    preferred: &[String],
    bytes: u64,
    seed: u64,
) -> BTreeSet<usize> {
    let is_named = |node: &Candidate<'_>| node.near || preferred.iter().any(|name| name == node.name);
    let mut chosen: BTreeSet<_> =
        (0..candidates.len()).filter(|position| is_named(&candidates[*position])).collect();
    let mut ranked: Vec<_> = candidates.iter().enumerate().collect();
    ranked.sort_by_cached_key(|(position, node)| {
        let lot = twox_hash::XxHash3_64::oneshot(&(seed ^ *position as u64).to_le_bytes());
        (node.suspect, !node.has_room_for(0), node.is_busy, lot)
    });
    for medium in [Medium::Dram, Medium::Gpu] {
        let (mut room, mut machines, mut domains) = (0, BTreeSet::new(), BTreeSet::new());
        for (number, (position, node)) in ranked.iter().filter(|(_, node)| node.medium == medium).enumerate()
        {
            let is_needed = number < SHORTLIST || room < bytes;
            let adds_machine = machines.len() < SHORTLIST && machines.insert(node.machine);
            let adds_domain = domains.len() < SHORTLIST && domains.insert(node.domain);
            if is_needed || adds_machine || adds_domain {
                room += headroom(node.capacity);
                chosen.insert(*position);
            }
        }
    }
    chosen
}

/// Cuts a replica that no single node can take into `(node, bytes)` pieces, or `None` if even that fails.
pub fn spread(candidates: &[Candidate<'_>], request: &PlacementRequest<'_>) -> Option<Vec<(usize, u64)>> {
    let cut = |room: fn(&Candidate<'_>) -> u64| {
        let nodes = candidates.iter().enumerate();
        let nodes = nodes.filter(|(position, node)| {
            !node.suspect && node.medium == Medium::Dram && request.admits(candidates, *position)
        });
        let mut rooms: Vec<_> =
            nodes.map(|(position, node)| (position, room(node) / ALIGNMENT * ALIGNMENT)).collect();
        rooms.sort_by_key(|(_, room)| std::cmp::Reverse(*room));
        let mut missing = request.size;
        for (_, room) in &mut rooms {
            *room = missing.min(*room);
            missing -= *room;
        }
        rooms.retain(|(_, bytes)| *bytes > 0);
        (missing == 0 && rooms.len() > 1).then_some(rooms)
    };
    cut(|node| node.free).or_else(|| cut(|node| node.capacity))
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMPTY: Candidate<'static> = Candidate {
        name: "",
        domain: "",
        machine: None,
        capacity: 6400,
        free: 6400,
        near: false,
        keeps_own_writes: false,
        is_busy: false,
        suspect: false,
        medium: Medium::Dram,
        process: 0,
    };
    const WISH: PlacementRequest<'static> =
        PlacementRequest { size: 640, preferred: &[], holders: &[], refused: &[], gpu: false };

    /// Puts each DRAM node in a process of its own.
    fn apart<const N: usize>(mut nodes: [Candidate<'_>; N]) -> [Candidate<'_>; N] {
        let dram = (0..).zip(&mut nodes).filter(|(_, node)| node.medium == Medium::Dram);
        dram.for_each(|(process, node)| node.process = process);
        nodes
    }

    /// How often each node is chosen, out of 1000.
    fn shares<const N: usize>(nodes: [Candidate<'_>; N], request: PlacementRequest<'_>) -> [u32; N] {
        let nodes = apart(nodes);
        let (mut rng, mut counts) = (fastrand::Rng::with_seed(1), [0; N]);
        (0..1000).filter_map(|_| choose(&nodes, &request, rng.u64(..))).for_each(|node| counts[node] += 1);
        counts
    }

    #[test]
    fn near_nodes_win_while_they_have_room() {
        let near = Candidate { near: true, ..EMPTY };
        assert_eq!(shares([EMPTY, near], WISH), [0, 1000]);
        assert_eq!(shares([EMPTY, Candidate { free: 700, ..near }], WISH), [1000, 0]);
        assert_eq!(shares([EMPTY, Candidate { suspect: true, ..near }], WISH), [1000, 0]);
    }

    #[test]
    fn load_follows_free_space_and_then_capacity() {
        let [half, whole] = shares([Candidate { free: 3200, ..EMPTY }, EMPTY], WISH);
        assert!((280..390).contains(&half), "{half} against {whole}");
        let full = Candidate { free: 0, ..EMPTY };
        let [near, large] =
            shares([Candidate { near: true, ..full }, Candidate { capacity: 19200, ..full }], WISH);
        assert!((200..300).contains(&near), "{near} against {large}");
    }

    #[test]
    fn a_busy_node_is_passed_over_unless_it_is_near_or_alone_has_room() {
        let busy = Candidate { is_busy: true, ..EMPTY };
        assert_eq!(shares([busy, Candidate { free: 3200, ..EMPTY }], WISH), [0, 1000]);
        assert_eq!(shares([busy, Candidate { free: 0, ..EMPTY }], WISH), [1000, 0]);
        assert_eq!(shares([Candidate { near: true, ..busy }, EMPTY], WISH), [1000, 0]);
    }

    #[test]
    fn a_shortlist_has_every_rare_kind_of_node_and_draws_the_rest_evenly() {
        let full = Candidate { free: 0, ..EMPTY };
        let mut nodes = vec![
            EMPTY,
            Candidate { near: true, ..full },
            Candidate { name: "preferred", ..full },
            Candidate { domain: "other", ..full },
            Candidate { machine: Some("other"), ..full },
            Candidate { medium: Medium::Gpu, ..full },
        ];
        nodes.resize(106, full);
        let (mut rng, mut draws) = (fastrand::Rng::with_seed(0), [0; 106]);
        for _ in 0..1000 {
            let chosen = shortlist(&nodes, &["preferred".into()], 1, rng.u64(..));
            assert!(chosen.len() <= SHORTLIST + 5);
            chosen.into_iter().for_each(|node| draws[node] += 1);
        }
        assert_eq!(draws[..6], [1000; 6]);
        assert!(draws[6..].iter().all(|draws| (100..200).contains(draws)), "{draws:?}");
        assert!((50..56).contains(&shortlist(&nodes, &[], 50 * headroom(6400), 0).len()));
    }

    #[test]
    fn replicas_avoid_each_other_and_follow_preferences() {
        let nodes = [EMPTY, Candidate { name: "b", ..EMPTY }, Candidate { domain: "other", ..EMPTY }];
        assert_eq!(shares(nodes, PlacementRequest { holders: &[0], ..WISH }), [0, 0, 1000]);
        assert_eq!(shares(nodes, PlacementRequest { holders: &[0], refused: &[2], ..WISH }), [0, 1000, 0]);
        assert_eq!(
            shares(nodes, PlacementRequest { preferred: &["unknown".into(), "b".into()], ..WISH }),
            [0, 1000, 0]
        );
        assert_eq!(shares(nodes, PlacementRequest { holders: &[0, 1, 2], ..WISH }), [0, 0, 0]);
    }

    #[test]
    fn replicas_avoid_one_machine_whatever_its_nodes_call_their_domains() {
        let info = |host: &str, domain: &str| {
            let (name, address, host, domain) = (String::new(), String::new(), host.into(), domain.into());
            let medium = Medium::Dram;
            NodeInfo {
                name,
                address,
                host,
                domain,
                socket: None,
                capacity: 6400,
                nics: 0,
                medium,
                process: 0,
            }
        };
        let second = |infos: [NodeInfo; 3]| {
            let nodes = infos.each_ref().map(|info| Candidate::new(info, 6400, false));
            shares(nodes, PlacementRequest { holders: &[0], ..WISH })
        };
        assert_eq!(second([info("a/1", "x"), info("a/2", "y"), info("b/1", "z")]), [0, 0, 1000]);
        assert_eq!(second([info("a/1", "x"), info("a/2", "y"), info("b/1", "x")]), [0, 0, 1000]);
        assert_eq!(second([info("a/1", "x"), info("a/2", "y"), info("a/3", "x")]), [0, 1000, 0]);
        // These could not read their boot ids.
        assert_eq!(second([info("/1", "x"), info("/1", "y"), info("b/1", "x")]), [0, 1000, 0]);
    }

    #[test]
    fn gpu_memory_is_for_those_who_ask_and_never_backs_up_its_own_process() {
        let full = Candidate { name: "a", free: 0, ..EMPTY };
        let nodes = [full, Candidate { name: "a/gpu0", medium: Medium::Gpu, ..EMPTY }];
        assert_eq!(shares([full, Candidate { medium: Medium::Disk, ..EMPTY }], WISH), [1000, 0]);
        assert_eq!(shares(nodes, WISH), [1000, 0]);
        assert_eq!(shares(nodes, PlacementRequest { gpu: true, ..WISH }), [0, 1000]);
        assert_eq!(shares(nodes, PlacementRequest { gpu: true, refused: &[1], ..WISH }), [1000, 0]);
        assert_eq!(shares(nodes, PlacementRequest { holders: &[0], ..WISH }), [0, 0]);
        assert_eq!(shares(nodes, PlacementRequest { holders: &[1], ..WISH }), [0, 0]);
    }

    #[test]
    fn an_object_larger_than_any_node_is_cut() {
        let large = PlacementRequest { size: 10_000, ..WISH };
        assert_eq!(choose(&[EMPTY; 3], &large, 0), None);
        assert_eq!(spread(&[EMPTY; 3], &large), Some(vec![(0, 6400), (1, 3600)]));
        assert_eq!(spread(&apart([EMPTY; 2]), &PlacementRequest { holders: &[1], ..large }), None);
    }
}
