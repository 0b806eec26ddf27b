//! A pod that somebody wants to create, as its author wrote it.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::Pod;
use kube_core::ResourceExt;
use serde_json::Value;

use super::{
    borrowing, cautions,
    charge::largest_affordable,
    charge_of, enforcement, isolation, limits, other_queues, rewrite,
    strip::{containers, read, strip},
    undoing,
    vet::{fit_aliyun_units, resolve_percentages, vet},
};
use crate::{
    Settings,
    api::{CardSelector, Request, ticket::Ticket},
    cluster::{Cluster, PodFacts, Stretching},
    containers::{all_containers, resource_of},
    names::{annotation, label, resource},
    request::{self, Asked, Denial, Gang, Spellings, Wish},
    text::shorten,
};

pub struct Proposal {
    /// Without our fields, and with the tolerations that sharing pods get.
    pub(super) object: Value,
    /// The same, typed.
    pub(super) pod: Pod,
    /// `None` if it asks for no share.
    pub(super) asked: Result<Option<Asked>, Denial>,
    /// The ticket that it came with.
    pub(super) earlier: Option<Ticket>,
    /// Whether it had a request below its limit, which Kubernetes allows in no template.
    was_folded: bool,
}

impl Proposal {
    /// Fails only on what is no pod at all.
    pub fn read(mut object: Value, namespace: &str, settings: &Settings) -> Result<Self, Denial> {
        let reports = [annotation::GPU_UUID, annotation::GPU_INDEX, annotation::RESERVED_NODE];
        let report = reports.into_iter().find(|key| object["metadata"]["annotations"].get(key).is_some());
        let is_charged = containers(&mut object)
            .any(|it| it["resources"]["limits"][resource::GPU_MEM].as_str().is_some_and(|size| size != "0"));
        let unreadable = |error: serde_json::Error| {
            Denial(format!("cannot read the pod: {}", shorten(&error.to_string(), 200)))
        };
        let (mut pod, earlier) = strip(&mut object).map_err(unreadable)?;
        let folded = borrowing::fold_limit(&mut object, &pod);
        if folded.is_some() {
            pod = read(&mut object).map_err(unreadable)?;
        }
        pod.metadata.namespace = Some(namespace.to_owned());

        let mut asked = settings.read(&pod).map_err(|Denial(cause)| match cautions::of_limit_range(&pod) {
            Some(range) => Denial(format!("{cause}. Note that {range}")),
            None => Denial(cause),
        });
        let annotated = folded.and_then(|_| Wish::of(pod.metadata.annotations.as_ref()).ok()?.limit);
        if annotated.is_some() && annotated != folded {
            let (key, resource) = (annotation::LIMIT, resource::GPU_MEM);
            asked = Err(Denial(format!(
                "the annotation {key} differs from the limit of {resource}; keep one of the two"
            )));
        }
        // `kubectl debug --copy-to` drops the labels and annotations that asked.
        if let (Ok(asked @ None), Some(ticket), Some(spec), true) =
            (&mut asked, &earlier, &pod.spec, is_charged)
        {
            *asked = Asked::of_ticket(ticket, spec).map(|asked| {
                let warning = format!(
                    "the pod keeps the share of the pod that it copies; for none, remove its {}",
                    resource::GPU_MEM
                );
                Asked { warnings: vec![warning], ..asked }
            });
        }
        if let Ok(Some(asked)) = &mut asked {
            asked.limit = folded.or(asked.limit);
            asked.written_limit = folded.or(earlier.as_ref().and_then(|ticket| ticket.written_limit));
            asked.warnings.extend(other_queues::warn_of_gang(&object, &asked.request));
            rewrite::tolerate(&mut object, &mut pod, settings);
            if let Some(key) = report.filter(|_| earlier.is_none()) {
                let fix = format!("to choose a card, use {}", annotation::UUIDS);
                asked.warnings.push(format!(
                    "the annotation {key} only reports a placement, and is overwritten; {fix}"
                ));
            }
            if let Some(Ticket { request, .. }) = earlier.as_ref().filter(|it| {
                let choice = |request: &Request| {
                    let CardSelector { models, avoid_models, uuids, avoid_uuids, .. } =
                        request.selector.clone();
                    (request.cards, models, avoid_models, uuids, avoid_uuids)
                };
                choice(&it.request) != choice(&asked.request)
            }) {
                asked
                    .warnings
                    .push(format!("the pod copies one that has {request}, and does not ask for the same"));
            }
            asked.warnings.extend(cautions::of_pod(&pod, asked, settings));
        }
        Ok(Self { object, pod, asked, earlier, was_folded: folded.is_some() })
    }

    /// The gang of another project that is to be its group, once [`Self::join`] has its size.
    pub fn gang(&self) -> Option<Gang> {
        let names_group = self.pod.annotations().contains_key(annotation::GROUP);
        self.asked().ok()?.filter(|asked| asked.request.group.is_none() && !names_group)?;
        Gang::of(&self.pod)
    }

    /// `object` is the one that has the gang's size, or null if there is none.
    pub fn join(&mut self, gang: &Gang, object: &Value, settings: &Settings) {
        let Ok(Some(asked)) = &mut self.asked else { return };
        match gang.group(object, settings.spellings) {
            Ok(group) => asked.request.group = group,
            Err(why) => asked.warnings.push(format!("the pod is placed by itself, as {why}")),
        }
        if let Some(Err(denial)) =
            asked.request.group.as_mut().map(|it| request::loosen(it, self.pod.annotations()))
        {
            self.asked = Err(denial);
        }
    }

    /// Denies the request if no node could ever serve it, and adds what its namespace calls for.
    pub fn vet(&mut self, cluster: &Cluster, settings: &Settings) {
        if let Err(denial) = self.check(cluster, settings) {
            self.asked = Err(denial);
        }
    }

    fn check(&mut self, cluster: &Cluster, settings: &Settings) -> Result<(), Denial> {
        let (Ok(Some(asked)), pod, Some(spec)) = (&mut self.asked, &self.pod, &self.pod.spec) else {
            return Ok(());
        };
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let rules = cluster.model_rules(namespace)?;
        asked.request.selector.allowed_models = rules.allowed();
        fit_aliyun_units(cluster, pod, asked, settings);
        resolve_percentages(cluster, pod, asked, settings);
        isolation::apply(cluster, pod, asked)?;
        enforcement::vet(cluster, pod, asked, settings)?;
        // These are charged for more than they ask for.
        if asked.request.isolated || asked.request.compute.guarantee.is_some() {
            asked.request.selector.max_mib =
                largest_affordable(cluster, namespace, &asked.request, settings)?;
        }
        asked.warnings.extend(undoing::warn(pod, asked, settings));
        limits::check_class(cluster, namespace, spec)?;
        limits::check_quotas(cluster, namespace, asked, settings)?;
        limits::check_ranges(cluster, namespace, spec, asked)?;
        let warning = vet(cluster, asked, settings)?;
        asked.warnings.extend(warning);
        limits::check_model_quotas(cluster, &rules, &asked.request, settings)?;
        let charge = |asked: &Asked| charge_of(cluster, &facts(pod, asked, ""), None, settings);
        limits::check_size(cluster, namespace, &asked.request, || charge(asked))?;
        limits::check_growth(cluster, namespace, || charge(asked))?;
        if asked.request.compute.guarantee.is_some()
            && cluster.quotas().of(namespace).any(|(_, it)| it.gpu_mem().is_some())
        {
            asked.warnings.extend(limits::of_guarantee(&asked.request, charge(asked)));
        }
        let has_limit =
            asked.limit.is_some() || self.object["metadata"]["annotations"].get(annotation::LIMIT).is_some();
        borrowing::vet(cluster, pod, asked)?;
        asked.warnings.extend(has_limit.then(|| cluster.limit_for(&facts(pod, asked, "")).1).flatten());
        Ok(())
    }

    /// Adds what there is to say of the workload whose template this is.
    pub fn vet_workload(&mut self, cluster: &Cluster, workload: &Value, settings: &Settings) {
        if self.was_folded && workload["kind"] != "Pod" {
            self.asked = Err(Denial(format!(
                "Kubernetes wants a template's request and limit of {} to be equal; write the request under limits, and the \
                 limit in the pod's annotation {}",
                resource::GPU_MEM,
                annotation::LIMIT
            )));
        }
        if let Ok(Some(asked)) = &mut self.asked {
            asked.warnings.extend(other_queues::warn_of_miscount(workload, &self.pod, asked));
            asked.warnings.extend(request::warn_of_workload(workload).filter(|_| workload["kind"] != "Pod"));
            asked.warnings.extend(cautions::of_workload(
                cluster,
                workload,
                &facts(&self.pod, asked, ""),
                settings,
            ));
        }
    }

    /// All that there is to warn of, whether it asks for a share or not.
    pub fn warnings(&self, cluster: &Cluster, settings: &Settings) -> Result<Vec<String>, Denial> {
        let without_share = || {
            let of_spelling = cautions::warn_of_spelling(cluster, &self.pod, settings);
            Vec::from_iter(of_spelling.or_else(|| request::warn_of_refinement(&self.pod)))
        };
        Ok(self.asked()?.map_or_else(without_share, |asked| asked.warnings.clone()))
    }

    /// `None` if it asks for no share.
    pub fn asked(&self) -> Result<Option<&Asked>, Denial> {
        self.asked.as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    /// The pod for the picker, if it has a valid request.
    pub fn facts(&self, id: &str) -> Option<PodFacts> {
        Some(facts(&self.pod, self.asked().ok()??, id))
    }
}

/// Without the resources that the webhook will take off, so that the picker does not look for them.
fn facts(pod: &Pod, asked: &Asked, id: &str) -> PodFacts {
    let mut pod = Cow::Borrowed(pod);
    if pod
        .spec
        .iter()
        .flat_map(all_containers)
        .any(|it| asked.removed().any(|name| resource_of(it, name).is_some()))
    {
        asked.consume(pod.to_mut());
    }
    let mut facts = PodFacts::proposed(&pod, id, asked.request.clone());
    let wish = Wish { limit: asked.limit, ..facts.wish() };
    if let Some(sharing) = facts.sharing.as_mut().filter(|_| asked.limit.is_some()) {
        sharing.stretching = Some(Box::new(Stretching {
            wish: Ok(wish),
            condition: None,
            stays_awake: Wish::stays_awake(pod.metadata.annotations.as_ref()) != Ok(false),
            awake: None,
        }));
    }
    facts
}

/// For a namespace that has not opted in. Left alone, a sharing pod there would stay Pending, or run without a card,
/// and never learn why.
pub fn deny_if_sharing(mut object: Value, namespace: &str, settings: &Settings) -> Option<Denial> {
    // HAMi and KAI may still be serving the namespaces that have not opted in.
    let spellings = Spellings { hami: false, kai: false, nvidia: false, ..settings.spellings };
    let (pod, ticket) = strip(&mut object).ok()?;
    let is_sharing = ticket.is_some() || request::read(&pod, spellings) != Ok(None);
    let namespace = shorten(namespace, 63).escape_debug().to_string();
    is_sharing.then(|| {
        Denial(format!(
            "the pod asks for a GPU share, but namespace {namespace} has not opted in to vramshare; run: \
             kubectl label namespace {namespace} {}=true --overwrite",
            label::ENABLED
        ))
    })
}
