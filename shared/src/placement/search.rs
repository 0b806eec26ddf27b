//! Going through the nodes for a pod's best place.

use std::borrow::Cow;

use super::{Picker, borrowers::Squeeze, cost::Cost, members::Gathering, policy::Scorer, siblings::Siblings};
use crate::{
    Mib,
    api::{Card, Policy},
    cluster::{NodeState, Offer},
    text::digest,
};

/// The search ends once this many nodes have had room, from the first that could take the pod, unless the best so far
/// falls short in something other than its cost.
const ENOUGH_NODES: usize = 1500;
/// In a cluster of more, the replicas' searches begin at most this far apart, so that pods of one burst still meet.
const SCATTERED_NODES: u64 = 64;

/// Lower is better, and each field breaks the ties of those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    takes_loans_back: bool,
    /// The opposite of the pod's preference.
    dislike: i64,
    gathering: Gathering,
    /// The grade of an isolated pod's cards. It is charged for all of them, so that comes before its siblings.
    outsize: i64,
    /// Whether a pod of lower priority has claimed the room. Its wait or its victims would then have been in vain.
    takes_claimed_room: bool,
    /// Whether an autoscaler could otherwise remove the node.
    could_go: bool,
    /// The siblings on the node and on the cards.
    crowd: [u32; 2],
    cramps_borrowers: bool,
    is_contested: bool,
    cost: Cost,
}

/// The positions of a node's cards, and what they cost.
type Choice = (Vec<usize>, Cost);

struct Search<'a, 'p> {
    picker: &'p Picker<'a>,
    policy: Policy,
    scorer: Scorer<'a>,
    /// For a borrower that cannot have all of its limit anywhere. It goes where it can have most.
    cramped: Option<Scorer<'a>>,
    limit: Option<Mib>,
    siblings: Siblings<'a>,
    /// What no node beats, but for its cost and for a group.
    ideal: Rank,
}

/// A node, and the positions of the cards. See [`Picker::pick`] for `scatter`.
pub(super) fn best_place<'a>(
    picker: &Picker<'a>,
    policy: Policy,
    scatter: Option<u64>,
) -> Option<(&'a NodeState, Vec<usize>)> {
    let Picker { cluster, pod, now, .. } = *picker;
    // The other policies know no grades.
    let policy = if picker.request.isolated { Policy::Fragmentation } else { policy };
    let scatter = scatter.filter(|_| cluster.has_room_to_keep_apart());
    let offers = cluster.offers(pod.node.as_deref());
    let start = match scatter.unwrap_or(0) {
        random if offers.len() > ENOUGH_NODES => digest([pod.owner.as_str()]) / 2 + random % SCATTERED_NODES,
        random => random,
    };
    let (last, first) = offers.split_at(start.checked_rem(offers.len() as u64)? as usize);
    // One of its group's nodes mostly wins, and the others then cost little.
    let of_group =
        picker.members().into_iter().flat_map(|members| members.nodes()).filter(|_| pod.node.is_none());
    let of_group = of_group.flat_map(|node| cluster.offers(Some(node)));

    let mut search = Search::new(picker, policy);
    let mut best: Option<(Rank, &NodeState, Vec<usize>)> = None;
    let mut with_room = 0;
    for offer in of_group.chain(first).chain(last) {
        if with_room >= ENOUGH_NODES
            && let Some((rank @ Rank { cost, .. }, ..)) = best
            && rank == (Rank { cost, ..search.ideal })
            && !search.scorer.is_last_resort(cost)
        {
            break;
        }
        let wins = |rank: Rank| best.as_ref().is_none_or(|(other, ..)| rank < *other);
        let Some((rank, cards)) = search.rank(offer, wins) else { continue };
        with_room += usize::from(best.is_some());
        // Few nodes get further, so the other rules cost little however many the pod has.
        let node = wins(rank).then(|| cluster.node(&offer.node)).flatten();
        let Some((node, facts)) = node.and_then(|node| Some((node, node.facts.as_ref()?))) else { continue };
        let is_contested = scatter.is_some() && cluster.is_contested(&node.name, now);
        let could_go = policy != Policy::Spread && facts.has_pool_taint() && node.is_vacant();
        let rank = Rank { dislike: -picker.preference(node, facts), could_go, is_contested, ..rank };
        if wins(rank) && picker.admits(node).is_ok() && picker.has_space(node).is_ok() {
            best = Some((rank, node, cards));
        }
    }
    best.map(|(_, node, cards)| (node, cards))
}

impl<'a, 'p> Search<'a, 'p> {
    fn new(picker: &'p Picker<'a>, policy: Policy) -> Self {
        let limit = picker.cluster.limit_for(picker.pod).0;
        Self {
            picker,
            policy,
            scorer: Scorer::new(policy, picker),
            cramped: limit
                .map(|_| Scorer::new(if policy == Policy::Pack { policy } else { Policy::Spread }, picker)),
            limit,
            siblings: Siblings::of(picker.cluster, picker.pod, policy),
            ideal: Rank { dislike: -picker.greatest_preference(), ..Default::default() },
        }
    }

    /// The node's best cards, with as much of their rank as its offer shows. `None` if it has none, or cannot win.
    fn rank(&mut self, offer: &'a Offer, wins: impl Fn(Rank) -> bool) -> Option<(Rank, Vec<usize>)> {
        let picker = self.picker;
        let node = || picker.cluster.node(&offer.node);
        let own_cards =
            (!picker.request.selector.goes_by_model()).then(|| Some(&node()?.spec()?.cards[..])).flatten();
        let cards = own_cards.unwrap_or(&offer.build);
        let claimed = offer.has_claims.then(node).flatten();
        let mut offer = Cow::Borrowed(offer);
        if offer.has_claims || picker.has_bars() {
            let unclaimed = claimed.map(|node| picker.cluster.rooms_for(node, picker.pod));
            let rooms =
                picker.without_barred(&offer.node, cards, unclaimed.unwrap_or(Cow::Borrowed(&offer.rooms)));
            if let Cow::Owned(rooms) = rooms {
                offer.to_mut().rooms = rooms.into();
            }
        }
        let (rank, chosen) = self.rank_rooms(&offer, cards, &wins)?;
        let spared =
            claimed.and_then(|node| picker.cluster.sparing_outranked(node, picker.pod, &offer.rooms));
        let Some(spared) = spared else { return Some((rank, chosen)) };
        offer.to_mut().rooms = spared.into();
        let taking = (Rank { takes_claimed_room: true, ..rank }, chosen);
        self.rank_rooms(&offer, cards, &wins).into_iter().chain([taking]).min_by_key(|(rank, _)| *rank)
    }

    /// As [`Self::rank`], where the pod may have all of the offer's rooms.
    fn rank_rooms(
        &mut self,
        offer: &Offer,
        cards: &'a [Card],
        wins: impl Fn(Rank) -> bool,
    ) -> Option<(Rank, Vec<usize>)> {
        let (picker, request, mut offer) = (self.picker, self.picker.request, Cow::Borrowed(offer));
        let mut gathering = Gathering::default();
        if let Some(members) = picker.members() {
            let estimate = members.estimate(&offer, cards, picker.pod, request);
            wins(Rank { gathering: estimate.at_best(), ..self.ideal }).then_some(())?;
            let gathered = members.gather(&offer, cards, request, estimate);
            (gathering, offer) = (gathered.0, Cow::Owned(gathered.1));
        }

        let (squeeze, (crowd, (chosen, cost))) = if self.limit.is_none() && offer.lending.is_empty() {
            (Squeeze::None, self.least_crowded(&offer, cards, Squeeze::None)?)
        } else {
            Squeeze::ALL.into_iter().skip((self.policy == Policy::Pack).into()).find_map(|squeeze| {
                Some((
                    squeeze,
                    self.least_crowded(&squeeze.narrow(&offer, request, self.limit), cards, squeeze)?,
                ))
            })?
        };
        let cramps_borrowers = squeeze > Squeeze::None && self.policy != Policy::Pack;
        let takes_loans_back = squeeze == Squeeze::Loans;
        let outsize = if request.isolated { cost[0] } else { 0 };
        Some((
            Rank { takes_loans_back, gathering, outsize, crowd, cramps_borrowers, cost, ..self.ideal },
            chosen,
        ))
    }

    fn least_crowded(
        &mut self,
        offer: &Offer,
        cards: &'a [Card],
        squeeze: Squeeze,
    ) -> Option<([u32; 2], Choice)> {
        let scorer = self.cramped.as_mut().filter(|_| squeeze > Squeeze::None).unwrap_or(&mut self.scorer);
        match self.siblings.on(&offer.node) {
            None => Some(([0; 2], scorer.best_cards(offer, cards)?)),
            Some(crowd) => crowd.narrow(offer).find_map(|(on_cards, offer)| {
                Some(([crowd.on_node, on_cards], scorer.best_cards(&offer, cards)?))
            }),
        }
    }
}
