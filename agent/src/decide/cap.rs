//! Whether a pod is to be capped, whether it is, and with which limits.

use jiff::Timestamp;
use vramshare_cap::{CardLimit, Limits, Uuid, usage::Refusals};
use vramshare_probe::report::Costs;
use vramshare_shared::{
    Mib,
    api::{Amount, Card, GpuNodeSpec, Reservation, Stretch, Uncapped, feature},
    names::env,
    plan::Notice,
    text::{count, quote},
    usage::CardUsage,
};

use super::proof;
use crate::state::{LocalPod, Proof, State};

/// The first driver that can limit a cgroup.
const DRIVER_WITH_LIMITS: u32 = 615;
/// A card keeps memory back for one pod in each GiB, and for this many at most.
const MOST_ALLOWANCES: u64 = 32;
/// So that a measure which neighbours have spoilt cannot take much of a card.
const LARGEST_ALLOWANCE: Mib = Mib::new(32);

pub fn requires(pod: &LocalPod) -> bool {
    pod.wants.as_ref().is_some_and(|wants| wants.request.requires.contains(feature::MEMORY_CAP))
}

pub fn applies_to(state: &State, pod: &LocalPod) -> bool {
    requires(pod) || state.cap.is_on_with(state.cap.labels.get(&pod.namespace))
}

/// The card itself holds a pod to its slice, so such a pod is given no library.
pub fn is_on_a_slice(state: &State, held: &Reservation) -> bool {
    let mut cards = state.spec().into_iter().flat_map(|spec| &spec.cards).chain(state.shared_cards());
    cards.any(|card| card.slice.is_some() && held.cards.contains_key(&card.uuid))
}

pub fn feature(state: &State) -> Option<&'static str> {
    proof::standing(state).filter(|_| state.cap.folder_problem.is_none()).map(|_| feature::MEMORY_CAP)
}

/// Why new pods that should be capped are not, and the fix.
pub fn problem(state: &State) -> Option<String> {
    let driver = proof::driver(state).filter(|_| proof::is_wanted(state))?;
    state.cap.folder_problem.clone().or_else(|| {
        Some(format!(
            "the memory cap failed its proof on driver {driver}, so pods run uncapped: {}; it is tried again within \
             the hour, or when the agent restarts",
            proof::failure(state)?.replace("; ", ", ")
        ))
    })
}

/// Why a running pod that is to be capped is not.
pub fn uncapped(state: &State, held: &Reservation, now: Timestamp) -> Option<Uncapped> {
    let pod = state.pods.get(held.uid()?).filter(|pod| pod.is_admitted && !pod.is_finished)?;
    if state.cap.pods.contains_key(&pod.uid) {
        let shows_it =
            |usage: &&CardUsage| usage.user(&pod.uid).is_some_and(|it| it.capped_processes < it.processes);
        let is_bypassed =
            |uuid: &String| state.usage.last_two(uuid, now).is_some_and(|both| both.iter().all(shows_it));
        held.cards.keys().any(is_bypassed).then_some(Uncapped::Bypassed)
    } else if state.cap.lost.contains(&pod.uid) || held.uncapped == Some(Uncapped::FilesLost) {
        Some(Uncapped::FilesLost)
    } else {
        (applies_to(state, pod) && !is_on_a_slice(state, held)).then_some(Uncapped::StartedWithout)
    }
}

/// The pods that the cap holds, by UID.
pub fn capped_pods(state: &State) -> impl Iterator<Item = (&String, &Refusals)> {
    let why_not = |uid| state.spec()?.started_by(uid)?.uncapped;
    state.cap.pods.iter().filter(move |(uid, _)| why_not(uid).is_none())
}

/// What a card keeps back for a pod's first process, of the memory that NVML puts down to nobody. The library charges
/// the rest, and all of it for further processes, so the card has enough however many there are.
fn allowance(costs: Costs) -> Mib {
    Mib::from_bytes_up(costs.uncharged).min(LARGEST_ALLOWANCE)
}

fn allowances(card: &Card) -> u64 {
    (card.total_mib.get() / 1024).min(MOST_ALLOWANCES)
}

/// It comes off the card's capacity.
pub fn kept_back(state: &State, card: &Card) -> Mib {
    let is_needed = proof::is_wanted(state) || !state.cap.pods.is_empty();
    proof::standing(state)
        .filter(|_| is_needed)
        .map_or(Mib::ZERO, |proof| allowance(proof.costs) * allowances(card))
}

/// A container's share of one of its pod's cards.
pub fn share_on(held: &Reservation, card: &Card, share: Amount) -> Mib {
    share.on(card.capacity_mib).min(held.on(&card.uuid))
}

/// The container's number is left to its folder. The containers of a pod that has been resized hold its share in common.
pub fn limits(
    spec: &GpuNodeSpec,
    held: &Reservation,
    cards: &[Card],
    share: Amount,
    costs: Costs,
) -> Option<Limits> {
    let limit = |(uuid, pod): (&String, &Mib)| {
        let share = if held.stretch.resize_mib.is_some() { Amount::Whole } else { share };
        let container = share_on(held, cards.iter().find(|card| card.uuid == *uuid)?, share).bytes();
        Some(CardLimit { uuid: Uuid::parse(uuid)?, container, pod: pod.bytes() })
    };
    let has_one_left = |card: &Card| {
        let neighbours =
            spec.started().filter(|other| other.id != held.id && other.cards.contains_key(&card.uuid));
        (neighbours.count() as u64) < allowances(card)
    };
    Some(Limits {
        container: 0,
        overhead: costs.total(),
        allowance: if cards.iter().all(has_one_left) { allowance(costs).bytes() } else { 0 },
        cards: held.cards.iter().map(limit).collect::<Option<_>>()?,
    })
}

/// The pod's size and limit on each card, in bytes.
pub fn grant(held: &Reservation, cards: &[Card]) -> Vec<[u64; 2]> {
    let limit = |uuid: &String| cards.iter().find(|card| card.uuid == *uuid).map(|card| held.limit_on(card));
    held.cards.iter().map(|(uuid, size)| [*size, limit(uuid).unwrap_or(*size)].map(Mib::bytes)).collect()
}

/// What has NVIDIA's toolkit set the driver's own limit. It would fail the container under cgroup v1.
///
/// The request is 0, where the toolkit would take it to be the limit. From Linux 6.14 a request is added to every parent
/// cgroup, and stays there when the container ends.
pub fn driver_variables(limits: &Limits, proof: &Proof, has_cgroup_v2: bool) -> Vec<(String, String)> {
    let release = proof::release(&proof.driver);
    let largest =
        limits.cards.iter().map(|card| Mib::from_bytes_up(card.container + limits.allowance).get()).max();
    let mib = largest.filter(|_| has_cgroup_v2 && release >= Some(DRIVER_WITH_LIMITS));
    let variables = mib.into_iter().flat_map(|mib| env::DRIVER_LIMITS.into_iter().zip([0, mib]));
    variables.map(|(name, mib)| (name.to_owned(), mib.to_string())).collect()
}

/// `container` is the name and the share of the one that was last refused, if its library says.
pub fn refusal_notice(
    pod: &LocalPod,
    held: Option<&Reservation>,
    refusals: Refusals,
    container: Option<(String, Mib)>,
) -> Notice {
    let Stretch { resize_mib, limit_mib, .. } = held.map(|held| held.stretch).unwrap_or_default();
    let size = held.and_then(|held| held.cards.values().copied().min()).unwrap_or_default();
    let share = match container {
        _ if limit_mib > Some(size) => format!(
            "the pod may borrow up to {} where memory is free, and its share is {size}",
            limit_mib.unwrap_or_default()
        ),
        _ if resize_mib.is_some() => format!("the pod's share is {size}"),
        Some((name, share)) => format!("the share of container {} is {share}", quote(&name)),
        None => {
            format!(
                "the pod's share is {}",
                pod.wants.as_ref().map(|it| it.request.to_string()).unwrap_or_default()
            )
        }
    };
    let message = format!(
        "the memory cap has refused {}, the latest of {}: {share}, which also holds each process's CUDA context; ask for \
         more, or use less",
        count(refusals.count as usize, "allocation"),
        Mib::from_bytes_up(refusals.last_bytes)
    );
    Notice { is_warning: true, reason: "GpuMemoryRefused".into(), message }
}

#[cfg(test)]
mod tests {
    use vramshare_shared::api::Request;

    use super::*;
    use crate::decide::testing::{NOW, gib, pod, proved, started, state};

    #[test]
    fn a_namespaces_label_beats_the_setting_either_way_and_a_requirement_beats_both() {
        let applies = |is_on, label: Option<&str>, requires: &[&str]| {
            let mut state = state([]);
            state.cap.is_on = is_on;
            state.cap.labels.extend(label.map(|value| ("ns".into(), value.into())));
            let requires = requires.iter().map(|name| name.to_string()).collect();
            applies_to(&state, &pod("p", Request { requires, ..gib(1) }))
        };
        assert!(applies(true, None, &[]) && applies(false, Some("true"), &[]));
        assert!(!applies(false, None, &[]) && !applies(true, Some("false"), &[]));
        assert!(applies(false, Some("false"), &[feature::MEMORY_CAP]));
    }

    #[test]
    fn a_running_pod_with_no_files_is_uncapped_where_the_cap_is_on_or_it_had_them() {
        let mut state = state([LocalPod { is_admitted: true, ..pod("p", gib(1)) }, pod("starting", gib(1))]);
        let why = |state: &State, name| uncapped(state, &started(name, 0, 1), NOW);
        assert_eq!(why(&state, "p"), None);
        state.cap.is_on = true;
        assert_eq!([why(&state, "p"), why(&state, "starting")], [Some(Uncapped::StartedWithout), None]);
        state.cap.lost.insert("p".into());
        assert_eq!(why(&state, "p"), Some(Uncapped::FilesLost));
        state.cap.pods.insert("p".into(), Refusals::default());
        assert_eq!(why(&state, "p"), None);
    }

    fn card(number: u128, gib: u64) -> Card {
        let (uuid, size) = (Uuid(number).to_string(), Mib::gib(gib));
        Card { uuid, total_mib: size, capacity_mib: size, ..Default::default() }
    }

    #[test]
    fn each_card_of_a_pod_has_its_own_limits_in_one_order_for_all_containers() {
        let cards = [card(2, 24), card(1, 16)];
        let mut held = started("p", 0, 1);
        held.cards =
            cards.iter().map(|card| (card.uuid.clone(), Mib::new(card.capacity_mib.get() / 2))).collect();
        let in_gib = |share| {
            let limits = limits(&GpuNodeSpec::default(), &held, &cards, share, Costs::default()).unwrap();
            limits
                .cards
                .iter()
                .map(|card| (card.uuid.0, card.container >> 30, card.pod >> 30))
                .collect::<Vec<_>>()
        };
        assert_eq!(in_gib(gib(3).amount), [(1, 3, 8), (2, 3, 12)]);
        assert_eq!(in_gib(Amount::Whole), [(1, 8, 8), (2, 12, 12)]);
        held.stretch.resize_mib = Some(Mib::gib(8));
        let resized =
            limits(&GpuNodeSpec::default(), &held, &cards, gib(3).amount, Costs::default()).unwrap();
        assert!(resized.cards.iter().all(|card| card.container == card.pod));
    }

    #[test]
    fn a_cards_pods_are_allowed_what_it_keeps_back_and_no_more_however_many_they_are() {
        for (size, uncharged, wanted) in [(15, 9, 135), (80, 9, 288), (80, 500, 1024)] {
            let (cards, mut state, mut spec) = ([card(1, size)], state([]), GpuNodeSpec::default());
            let costs = Costs { overhead: 100 << 20, uncharged: uncharged << 20, foreign_pids: false };
            state.survey.as_mut().unwrap().driver_version = Some("570.1".into());
            state.cap.is_on = true;
            state.cap.proof = Some(Proof { costs, ..proved("570.1", 0) });
            let allowed = (0..50).map(|number| {
                let shares =
                    vramshare_shared::api::Shares::from_iter([(cards[0].uuid.clone(), Mib::new(300))]);
                let held = Reservation { cards: shares, ..started(&number.to_string(), 0, 0) };
                spec.reservations.push(held.clone());
                let limits = limits(&spec, &held, &cards, Amount::Whole, costs).unwrap();
                assert_eq!(limits.overhead, (100 + uncharged) << 20);
                limits.allowance >> 20
            });
            assert_eq!([allowed.sum(), kept_back(&state, &cards[0]).get()], [wanted; 2]);
        }
    }

    #[test]
    fn the_drivers_own_limit_has_no_request_and_is_asked_for_only_where_the_toolkit_has_it() {
        let cards = vec![CardLimit { uuid: Uuid(1), container: 4 << 30, pod: 8 << 30 }];
        let limits = Limits { cards, ..Default::default() };
        let variables = |driver, is_v2| driver_variables(&limits, &proved(driver, 0), is_v2);
        let wanted = [("NVIDIA_GPU_MEMORY_REQUEST", "0"), ("NVIDIA_GPU_MEMORY_LIMIT", "4096")];
        assert_eq!(variables("615.20.03", true), wanted.map(|(name, mib)| (name.into(), mib.into())));
        assert!(variables("615.20.03", false).is_empty() && variables("595.45.04", true).is_empty());
    }
}
