//! Deny, reserve, or leave it to the reconciler.

use std::sync::Arc;

use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Settings,
    admission::{self, Admission, Admitted, Decision, Proposal, Step},
    cluster::{Cluster, Edit, Outcome, PodFacts},
    request::{self, Denial},
};

use crate::support::{admitted, at, gib, ledger, node, pod};

fn cluster(sizes: &[u64]) -> Cluster {
    let mut cluster = Cluster::default();
    cluster.apply_node(&node("a", json!({})));
    cluster.apply_ledger(ledger("a", sizes));
    cluster
}

fn vet(
    cluster: &Cluster,
    largest_card: Option<Mib>,
    size: &str,
    notes: Value,
) -> Result<Option<String>, Denial> {
    let container = json!({"name": "main", "resources": {"limits": {"vramshare.io/gpu-mem": size}}});
    let pod = pod("p", json!({"metadata": {"annotations": notes}, "spec": {"containers": [container]}}));
    let asked = request::read(&pod, Default::default())?.expect("it asks for a share");
    admission::vet(cluster, &asked, &Settings { largest_card, ..Default::default() })
}

/// Decides at `second`, holds what was decided, and says what that was.
fn decide(cluster: &mut Cluster, id: &str, size: u64, second: i64, patch: Value) -> &'static str {
    let pod = Arc::new(PodFacts::proposed(&pod(id, patch), id, gib(size)));
    match admission::decide(cluster, &pod, &Settings::default(), at(second), None) {
        Ok(Decision::Reserve(placement)) => {
            cluster.hold(&pod, &placement, at(second));
            "reserve"
        }
        Ok(Decision::Wait(_)) => "wait",
        Ok(Decision::Defer | Decision::Recall) => "defer",
        Err(_) => "deny",
    }
}

#[test]
fn never_is_told_from_not_now() {
    let (some, none, growing) = (cluster(&[16, 16]), Cluster::default(), Some(Mib::gib(80)));
    let denied = |size, notes| vet(&some, None, size, notes).unwrap_err().0;
    assert!(
        denied("17Gi", json!({})).contains("asks for 17 GiB on one card, but the largest card has 16 GiB")
    );
    assert!(denied("1Gi", json!({"vramshare.io/models": "H100"})).contains("the cluster has \"Tesla T4\""));
    assert!(denied("1Gi", json!({"vramshare.io/cards": "3"})).contains("no node has more than 2 cards"));
    assert_eq!(vet(&some, None, "16Gi", json!({})), Ok(None));

    let slip = vet(&some, None, "1Gi", json!({"vramshare.io/avoid-models": "Telsa-T4"}));
    assert!(slip.unwrap().unwrap().contains("TELSA-T4, matches no card"));
    assert!(vet(&none, None, "17Gi", json!({})).unwrap().unwrap().contains("no GPU card is known yet"));
    assert!(
        vet(&some, growing, "17Gi", json!({})).unwrap().unwrap().contains("it will wait for such a node")
    );
    assert!(vet(&none, growing, "81Gi", json!({})).is_err());
}

#[test]
fn a_newcomer_does_not_take_room_from_a_waiting_pod_unless_it_outranks_it() {
    let mut cluster = cluster(&[10, 4]);
    cluster.apply_pod(PodFacts::of(&admitted("waiter", gib(10), None, Mib::gib(10))));
    assert_eq!(decide(&mut cluster, "same", 5, 0, json!({})), "defer");
    assert_eq!(decide(&mut cluster, "elsewhere", 4, 0, json!({})), "reserve");
    assert_eq!(decide(&mut cluster, "higher", 5, 0, json!({"spec": {"priority": 1}})), "reserve");
}

#[test]
fn creates_that_keep_failing_stop_reserving() {
    let mut cluster = cluster(&[16, 16]);
    let retries =
        [0, 3, 6, 9].map(|second| decide(&mut cluster, &format!("try{second}"), 1, second, json!({})));
    assert_eq!(retries, ["reserve", "reserve", "defer", "defer"]);
    assert_eq!(decide(&mut cluster, "other", 1, 9, json!({"metadata": {"namespace": "other"}})), "reserve");
}

#[test]
fn a_pod_that_names_its_node_is_booked_there_or_denied() {
    let mut cluster = cluster(&[16]);
    let on = |node| json!({"spec": {"nodeName": node}});
    assert_eq!(decide(&mut cluster, "first", 10, 0, on("a")), "reserve");
    assert_eq!(decide(&mut cluster, "second", 10, 0, on("a")), "deny");
    assert_eq!(decide(&mut cluster, "third", 1, 0, on("nowhere")), "deny");
    assert_eq!(decide(&mut cluster, "free", 10, 0, json!({})), "wait");
}

/// Runs an admission to its end, with these outcomes for its writes. Also returns what it wrote.
fn admit(
    cluster: &mut Cluster,
    id: &str,
    object: Value,
    outcomes: &[Outcome],
) -> (Result<Admitted, Denial>, Vec<String>) {
    let (settings, mut writes) = (Settings::default(), Vec::new());
    let proposal = Proposal::read(object, "ns", &settings).expect("it is a pod");
    let mut admission = Admission::new(proposal, id, false);
    while let Step::Write { node, edit } = admission.step(cluster, &settings, at(0), None) {
        let outcome = outcomes[writes.len()];
        writes.push(format!(
            "{} {}",
            if matches!(edit, Edit::Drop { .. }) { "drop" } else { "reserve" },
            edit.id()
        ));
        let written = cluster.prepare(&node, std::slice::from_ref(&edit), at(0)).ledger;
        written
            .into_iter()
            .filter(|_| outcome == Outcome::Written)
            .for_each(|ledger| cluster.apply_ledger(ledger));
        cluster.let_go(&node, [&edit]);
        admission.written(outcome);
    }
    (admission.answer(&settings), writes)
}

fn asking(size: &str, node: Option<&str>) -> Value {
    let container = json!({"name": "main", "resources": {"limits": {"vramshare.io/gpu-mem": size}}});
    json!({"metadata": {"name": "p"}, "spec": {"nodeName": node, "containers": [container]}})
}

#[test]
fn a_refused_write_is_tried_again_and_an_unanswered_one_leaves_the_pod_waiting() {
    let node = |outcomes: &[Outcome], named| {
        admit(&mut cluster(&[16]), "id", asking("4Gi", named), outcomes).0.map(|it| it.booking.unwrap().node)
    };
    assert_eq!(node(&[Outcome::Refused, Outcome::Written], None), Ok(Some("a".into())));
    assert_eq!(node(&[Outcome::Unknown], None), Ok(None));
    assert!(node(&[Outcome::Unknown], Some("a")).unwrap_err().0.contains("ledger could not be written"));
}

#[test]
fn a_second_review_keeps_the_reservation_unless_the_pod_has_changed() {
    let (mut cluster, written) = (cluster(&[16]), [Outcome::Written; 2]);
    let mut first = admit(&mut cluster, "one", asking("4Gi", None), &written).0.unwrap().object;
    let (again, writes) = admit(&mut cluster, "two", first.clone(), &written);
    assert_eq!((&again.unwrap().object["spec"], writes.len()), (&first["spec"], 0));

    first["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "1".into();
    assert_eq!(admit(&mut cluster, "three", first, &written).1, ["drop one", "reserve three"]);
}

#[test]
fn a_job_that_kueue_would_miscount_and_a_gang_that_is_not_read_get_warnings() {
    let warnings = |kind: &str, limits: Value, annotations: Value| {
        let spec = json!({"containers": [{"name": "main", "resources": {"limits": limits}}]});
        let template = json!({"metadata": {"annotations": annotations}, "spec": spec});
        let mut proposal = Proposal::read(template, "ns", &Settings::default()).unwrap();
        let workload = json!({"kind": kind, "metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}});
        proposal.vet_workload(&Cluster::default(), &workload, &Settings::default());
        proposal.asked().unwrap().unwrap().warnings.join("; ")
    };
    let (size, half) = (json!({"vramshare.io/gpu-mem": "4Gi"}), json!({"vramshare.io/fraction": "0.5"}));
    assert_eq!(
        [warnings("Job", size.clone(), json!({})), warnings("Deployment", json!({}), half.clone())],
        ["", ""]
    );
    assert!(warnings("Job", json!({}), half).starts_with("Kueue will count 0 "));
    assert!(
        warnings("Job", json!({"aliyun.com/gpu-mem": "4"}), json!({}))
            .contains("only if its configuration turns that into")
    );
    assert!(
        warnings("Job", size.clone(), json!({"vramshare.io/cards": "2"}))
            .contains("though each takes 4 GiB on each of 2")
    );

    let mut gang = json!({"pod-group-name": "g"});
    assert!(
        warnings("Job", size.clone(), gang.clone()).starts_with("vramshare does not read KAI's PodGroup")
    );
    (gang["vramshare.io/group"], gang["vramshare.io/group-size"]) = ("g".into(), "2".into());
    assert_eq!(warnings("Job", size, gang), "");
}

#[test]
fn all_the_aliyun_units_that_a_card_shows_get_that_card_whole() {
    let (mut cluster, mut t4) = (cluster(&[]), ledger("a", &[15]));
    t4.spec.cards[0].capacity_mib = Mib::new(15360 - 445);
    cluster.apply_ledger(t4);
    let asked = |key: &str, sizes: &[&str]| {
        let container = |(name, size)| json!({"name": name, "resources": {"limits": {key: size}}});
        let containers: Vec<_> = ["a", "b"].into_iter().zip(sizes).map(container).collect();
        let mut proposal = Proposal::read(
            json!(pod("p", json!({"spec": {"containers": containers}}))),
            "ns",
            &Settings::default(),
        )?;
        proposal.vet(&cluster, &Settings::default());
        proposal.asked().map(|asked| {
            asked.unwrap().shares.values().map(|share| share.on(Mib::ZERO).get()).collect::<Vec<_>>()
        })
    };
    assert_eq!(asked("aliyun.com/gpu-mem", &["15"]), Ok(vec![14915]));
    assert_eq!(asked("aliyun.com/gpu-mem", &["10", "5"]), Ok(vec![9943, 4971]));
    assert_eq!(asked("aliyun.com/gpu-mem", &["14"]), Ok(vec![14336]));
    assert!(
        asked("vramshare.io/gpu-mem", &["15Gi"]).is_err() && asked("aliyun.com/gpu-mem", &["16"]).is_err()
    );
}
