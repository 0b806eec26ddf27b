//! `explain` keeps its word. Each suggestion is carried out here as a user would, on the objects themselves, and the real
//! admission and reconciler must then place the pods.

use std::collections::BTreeSet;

use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use vramshare_shared::{
    Fraction, Mib,
    api::{AgentState, Amount, GpuNode, Request, feature},
    explain::{Answer, Question, Step, Verdict, Workload, World},
};

use crate::{
    site::{Site, manifest, priority},
    support::{at, gib, ledger, merge, node, object},
};

const MODELS: [(&str, u64); 3] = [("T4", 16), ("L4", 24), ("A100", 40)];

/// Objects as the API server has them, and pods that somebody wants.
#[derive(Clone, Debug)]
struct Scene {
    nodes: Vec<(Value, GpuNode)>,
    /// Each with its name, its card as in "a0", its request and the rest of its manifest.
    running: Vec<(String, String, Request, Value)>,
    /// The namespace's quota of each model, or `None` where it may have any.
    quotas: Option<[Mib; 3]>,
    /// A waiter that is ahead of ours.
    earlier: Option<Value>,
    pod: Value,
    members: usize,
}

fn sized(random: &mut StdRng, most: u64, cpus: u64) -> Value {
    let size = format!("{}Gi", random.random_range(1..=most));
    manifest(
        &[json!({"vramshare.io/gpu-mem": size, "cpu": random.random_range(0..=cpus).to_string()})],
        json!({}),
    )
}

impl Scene {
    fn random(random: &mut StdRng) -> Self {
        let (mut nodes, mut running) = (Vec::new(), Vec::new());
        for name in &["a", "b", "c"][..random.random_range(1..=3)] {
            let (model, size) = *MODELS.choose(random).expect("there are some");
            let labels =
                json!({"vramshare.io/invite-only": "true", "kubernetes.io/hostname": name, "zone": name});
            let mut object = node(name, json!({"metadata": {"labels": labels}}));
            let mut ledger = ledger(name, &vec![size; random.random_range(1..=3)]);
            ledger.spec.agent.features.insert(feature::COMPUTE_SHARES.into());
            ledger.spec.cards.iter_mut().for_each(|card| card.model = model.into());
            let mut patch = json!({});
            match random.random_range(0..16) {
                0 => patch = json!({"spec": {"unschedulable": true}}),
                1 => patch = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
                2 | 3 => patch = json!({"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}}),
                4 => ledger.spec.agent.state = AgentState::NoDriver,
                5 => ledger.spec.cards[0].outside_mib = Mib::gib(size - 2),
                6 => ledger.spec.cordoned = ledger.spec.cards.iter().map(|it| it.uuid.clone()).collect(),
                _ => {}
            }
            object = crate::support::object(merged(json!(object), patch));
            for (index, card) in ledger.spec.cards.iter().enumerate() {
                for n in 0..random.random_range(0..=2) * usize::from(card.outside_mib.is_zero()) {
                    let mut request =
                        Request::of(Amount::Memory(Mib::gib(random.random_range(2..=size / 2))));
                    request.compute.guarantee =
                        Fraction::from_millionths(400_000).filter(|_| random.random_bool(0.4));
                    let app = ["w", "x", "y", "z"].choose(random);
                    let spec = json!({"overhead": {"cpu": "1"}, "priority": random.random_range(0..=1)});
                    let patch = json!({"metadata": {"labels": {"app": app}}, "spec": spec});
                    running.push((format!("r{name}{index}{n}"), format!("{name}{index}"), request, patch));
                }
            }
            nodes.push((json!(object), ledger));
        }

        let members = *[1, 1, 1, 2, 3].choose(random).expect("there are some");
        let apart = json!([{"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "w"}}}]);
        let annotated = |annotations: Value| json!({"metadata": {"annotations": annotations}});
        let wishes = [
            annotated(json!({"vramshare.io/models": MODELS.choose(random).map(|it| it.0)})),
            annotated(json!({"vramshare.io/cards": "2"})),
            annotated(json!({"vramshare.io/compute": "0.5"})),
            json!({"spec": {"nodeSelector": {"zone": "b"}}}),
            json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}}}),
        ];
        let mut pod = sized(random, 24, 7);
        wishes.into_iter().filter(|_| random.random_bool(0.2)).for_each(|wish| merge(&mut pod, wish));
        if members > 1 {
            merge(
                &mut pod,
                annotated(json!({"vramshare.io/group": "g", "vramshare.io/group-size": members.to_string()})),
            );
        }
        let quotas =
            random.random_bool(0.25).then(|| [(); 3].map(|()| Mib::gib(random.random_range(24..=60))));
        Self {
            nodes,
            running,
            quotas,
            earlier: random.random_bool(0.3).then(|| sized(random, 16, 2)),
            pod,
            members,
        }
    }

    fn site(&self) -> Site {
        let mut site = Site::new(&[]);
        (site.settings.preemption, site.settings.memory_cap, site.settings.compute_shares) =
            (false, true, true);
        for (node, ledger) in &self.nodes {
            site.cluster.apply_node(&object(node.clone()));
            site.cluster.apply_ledger(ledger.clone());
        }
        let quotas = MODELS.iter().zip(self.quotas.iter().flatten());
        site.allow_models(
            &quotas.map(|((model, _), size)| format!("{model}={}", size.quantity())).join(", "),
        );
        for (name, card, request, patch) in &self.running {
            site.run(name, card, request.clone(), patch.clone());
        }
        site
    }

    /// `None` if admission denies them.
    fn with_pods(&self) -> Option<Site> {
        let mut site = self.site();
        let ours = (0..self.members).map(|n| (format!("m{n}"), &self.pod));
        for (name, pod) in self.earlier.iter().map(|pod| ("earlier".to_owned(), pod)).chain(ours) {
            let created = site.create(merged(pod.clone(), json!({"metadata": {"name": name}})), &Value::Null);
            created.ok().or((name == "earlier").then_some(()))?;
            site.second += 1;
        }
        site.pass(3);
        Some(site)
    }

    fn is_placed(&self) -> bool {
        self.with_pods().is_some_and(|site| (0..self.members).all(|n| site.runs(&format!("m{n}"))))
    }

    /// Of the pod that waits, or else of its manifest.
    fn explain(&self, exists: bool) -> Option<Answer> {
        let (site, mut question) =
            (if exists { self.with_pods()? } else { self.site() }, Question::default());
        if exists {
            question.pods.push(object(site.object("m0")));
        } else {
            let pod = object(merged(self.pod.clone(), json!({"metadata": {"namespace": "ns"}})));
            let (object, gang, unknown_fields) = Default::default();
            let replicas = Some(self.members as u64);
            question.workloads.push(Workload {
                kind: "Job".into(),
                name: "m".into(),
                replicas,
                pod,
                object,
                gang,
                unknown_fields,
            });
        }
        World { index: site.cluster, settings: site.settings, tenant: None }
            .answer(question, at(site.second))
            .pop()
    }

    fn node(&mut self, name: &str) -> &mut (Value, GpuNode) {
        self.nodes.iter_mut().find(|(node, _)| node["metadata"]["name"] == name).expect("it names a node")
    }

    fn annotate(&mut self, key: &str, value: Option<String>) {
        let patch = json!({"metadata": {"annotations": {format!("vramshare.io/{key}"): value}}});
        json_patch::merge(&mut self.pod, &patch);
    }

    fn request(&mut self, resource: &str, amount: String) {
        let amounts = json!({resource: amount});
        merge(
            &mut self.pod["spec"]["containers"][0]["resources"],
            json!({"limits": amounts, "requests": amounts}),
        );
    }

    fn allow(&mut self, what: &str) {
        let before = self.pod["metadata"]["annotations"]["vramshare.io/group-allows"].as_str();
        let all = before.into_iter().chain([what]).join(", ");
        self.annotate("group-allows", Some(all));
    }

    fn carry_out(mut self, step: &Step) -> Self {
        match step {
            Step::AskFor { mib } => self.request("vramshare.io/gpu-mem", mib.quantity()),
            Step::AskForCards { cards } => self.annotate("cards", Some(cards.to_string())),
            Step::AskForCompute { millionths } => {
                let part = millionths.millionths();
                self.annotate("compute", (part > 0).then(|| (f64::from(part) / 1e6).to_string()));
            }
            Step::Request { resource, amount } if resource == "cpu" => {
                self.request("cpu", format!("{amount}m"))
            }
            Step::AcceptAnyCard => self.annotate("models", None),
            Step::SelectAnyNode => self.pod["spec"]["nodeSelector"] = json!({}),
            Step::Tolerate { taint } => {
                self.pod["spec"]["tolerations"] = json!([{"key": taint, "operator": "Exists"}])
            }
            Step::DropPodAffinity => self.pod["spec"]["affinity"] = json!({}),
            Step::AllowSharedCards => self.allow("shared-cards"),
            Step::AllowMixedModels => self.allow("mixed-models"),
            Step::RaiseQuota { model, mib } => {
                let quotas = MODELS.iter().zip(self.quotas.iter_mut().flatten());
                quotas.filter(|((name, _), _)| name == model).for_each(|(_, quota)| *quota = *quota + *mib);
            }
            Step::End { pods, .. } => {
                self.running.retain(|(name, ..)| !pods.contains(&format!("ns/{name}")));
                self.earlier.take_if(|_| pods.contains(&"ns/earlier".into()));
            }
            Step::EndOutside { node, .. } => self.node(node).1.spec.cards[0].outside_mib = Mib::ZERO,
            Step::Uncordon { node } => self.node(node).0["spec"]["unschedulable"] = false.into(),
            Step::RepairNode { node } => {
                self.node(node).0["status"]["conditions"][0]["status"] = "True".into()
            }
            Step::RepairAgent { node } => self.node(node).1.spec.agent.state = AgentState::Serving,
            Step::OpenCards { node } => self.node(node).1.spec.cordoned.clear(),
            Step::AddNodes { kind, nodes, .. } => {
                let (like, like_ledger) = self.node(&kind["node/".len()..]).clone();
                for name in (0..*nodes).map(|n| format!("new{n}")) {
                    let labels = json!({"vramshare.io/node": name, "kubernetes.io/hostname": name});
                    let metadata = json!({"labels": merged(like["metadata"]["labels"].clone(), labels)});
                    let new = node(
                        &name,
                        json!({"metadata": metadata, "spec": {"taints": like["spec"]["taints"]}}),
                    );
                    let cards = &like_ledger.spec.cards;
                    let mut ledger = ledger(&name, &vec![cards[0].total_mib.get() / 1024; cards.len()]);
                    ledger.spec.agent.features.clone_from(&like_ledger.spec.agent.features);
                    ledger.spec.cards.iter_mut().for_each(|card| card.model.clone_from(&cards[0].model));
                    self.nodes.push((json!(new), ledger));
                }
            }
            other => panic!("nothing in the scene calls for {other:?}"),
        }
        self
    }
}

fn merged(mut value: Value, patch: Value) -> Value {
    merge(&mut value, patch);
    value
}

#[test]
fn when_any_one_suggestion_is_carried_out_the_pod_is_placed() {
    let (mut steps, mut waiting, mut advised) = (BTreeSet::new(), 0, 0);
    for seed in 0..500 {
        let (mut scene, exists) = (Scene::random(&mut StdRng::seed_from_u64(seed)), seed % 2 == 0);
        scene.earlier.take_if(|_| !exists);
        let Some(answer) = scene.explain(exists).filter(|it| it.verdict != Verdict::Denied) else { continue };
        assert_eq!(answer.verdict != Verdict::Waits, scene.is_placed(), "seed {seed}: {}", answer.summary);
        if exists {
            // An earlier waiter that has started stays where it is.
            let site = scene.with_pods().unwrap();
            if let Some(pod) = scene.earlier.take_if(|_| site.runs("earlier")) {
                let (held, limits) = (
                    site.reservation("earlier").total(),
                    &pod["spec"]["containers"][0]["resources"]["limits"],
                );
                let patch = json!({"spec": {"overhead": {"cpu": limits["cpu"]}}});
                scene.running.push((
                    "earlier".into(),
                    site.card_of("earlier"),
                    Request::of(Amount::Memory(held)),
                    patch,
                ));
            }
        }
        let suggestions = answer.advice.iter().filter(|advice| !advice.steps.is_empty()).collect_vec();
        waiting += usize::from(answer.verdict == Verdict::Waits);
        advised += usize::from(!suggestions.is_empty());
        for advice in suggestions {
            let after = advice.steps.iter().fold(scene.clone(), Scene::carry_out);
            let told = || after.with_pods().map(|site| site.told);
            assert!(after.is_placed(), "seed {seed}: {} {:?}", advice.text, told());
            steps.extend(advice.steps.iter().map(|step| json!(step)["step"].to_string()));
        }
    }
    assert!(
        waiting > 150 && advised * 100 >= waiting * 97,
        "{advised} of {waiting} waiting pods got a suggestion"
    );
    assert_eq!(steps.len(), 18, "{steps:?}");
}

#[test]
fn booked_compute_is_named_where_it_is_in_the_way_and_is_preempted_like_memory() {
    for (held_at, victims) in [(9, 0), (-1, 1)] {
        let (mut site, mut request) = (Site::new(&[("a", &[16])]), gib(1));
        site.change("a", |spec| _ = spec.agent.features.insert(feature::COMPUTE_SHARES.into()));
        request.compute.guarantee = Fraction::from_millionths(800_000);
        site.run("r", "a0", request.clone(), priority(held_at));
        site.wait("p", request, json!({}));
        let question = Question { pods: vec![object(site.object("p"))], ..Default::default() };
        let answer = World { index: site.cluster, settings: site.settings, tenant: None }
            .answer(question, at(0))
            .remove(0);
        assert!(answer.refusals[0][0].reason.contains("only 20% of its compute"));
        assert_eq!(answer.advice[0].text, "Ask for at most 20% guaranteed compute.");
        assert_eq!(answer.turn.unwrap().victims.len(), victims);
    }
}
