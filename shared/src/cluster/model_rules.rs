//! The models that a namespace may use, and how much of each.
//!
//! A pod's model is not known when Kubernetes charges it to a ResourceQuota, so these quotas are counted from the ledgers.

use std::fmt;

use itertools::Itertools;

use super::{Cluster, PodFacts};
use crate::{Mib, api::ModelPattern, names::annotation, request::Denial, text::quote};

const MAX_RULES: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct ModelRule {
    /// `None` for all other models.
    pub pattern: Option<ModelPattern>,
    pub quota: Option<Mib>,
}

/// Empty where the namespace may use any model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelRules(pub Vec<ModelRule>);

impl ModelRules {
    /// As in `T4, A100=80Gi, *`.
    pub fn parse(text: &str) -> Result<Self, Denial> {
        let wrong = |cause: String| {
            let (key, text) = (annotation::MODELS, quote(text));
            Denial(format!(
                "the namespace's annotation {key} is {text}: {cause}; write it as in \"T4, A100=80Gi\""
            ))
        };
        let rule = |item: &str| {
            let (name, quota) =
                item.split_once('=').map_or((item, None), |(name, size)| (name.trim(), Some(size)));
            let is_a_name = name.chars().all(|c| c.is_alphanumeric() || " -_.".contains(c));
            let pattern = ModelPattern::words(name).filter(|_| is_a_name);
            if pattern.is_none() && name != "*" {
                return Err(wrong(format!("{} is no model", quote(name))));
            }
            let quota = quota.map(|size| size.trim().parse()).transpose();
            Ok(ModelRule { pattern, quota: quota.map_err(wrong)? })
        };
        let items = text.split([',', ';', '\n']).map(str::trim).filter(|item| !item.is_empty());
        let mut rules: Vec<_> = items.take(MAX_RULES + 1).map(rule).collect::<Result<_, _>>()?;
        if rules.len() > MAX_RULES {
            return Err(wrong(format!("it has over {MAX_RULES} items")));
        }
        rules.sort_by_key(|rule| rule.pattern.is_none());
        Ok(Self(rules))
    }

    /// Empty for any.
    pub fn allowed(&self) -> Vec<ModelPattern> {
        self.0.iter().map(|rule| rule.pattern.clone()).collect::<Option<_>>().unwrap_or_default()
    }

    /// The position of the first rule that names the model.
    fn position(&self, model: &str) -> Option<usize> {
        self.0.iter().position(|rule| rule.pattern.as_ref().is_none_or(|pattern| pattern.matches(model)))
    }

    pub fn quota(&self, model: &str) -> Option<Mib> {
        self.0[self.position(model)?].quota
    }
}

impl fmt::Display for ModelRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items = self.0.iter().map(|ModelRule { pattern, quota }| {
            let name = pattern.as_ref().map_or("*".into(), ToString::to_string);
            quota.map_or(name.clone(), |quota| format!("{name}={}", quota.quantity()))
        });
        write!(f, "{}", items.format(", "))
    }
}

/// What is left of a namespace's quotas of models.
#[derive(Clone, Debug, Default)]
pub struct ModelQuotas(ModelRules);

impl ModelQuotas {
    /// `None` where the model has no quota.
    pub fn left(&self, model: &str) -> Option<Mib> {
        self.0.quota(model)
    }

    pub fn is_empty(&self) -> bool {
        self.0.0.is_empty()
    }
}

impl Cluster {
    pub fn model_rules(&self, namespace: &str) -> Result<ModelRules, Denial> {
        self.label(namespace, annotation::MODELS)
            .map_or(Ok(ModelRules::default()), |text| ModelRules::parse(text))
    }

    /// For a trial: as if the namespace's annotation gave the model so much more.
    pub(crate) fn raise_model_quota(&mut self, namespace: &str, model: &str, more: Mib) {
        let mut rules = self.model_rules(namespace).unwrap_or_default();
        if let Some(quota) = rules.position(model).and_then(|at| rules.0[at].quota.as_mut()) {
            *quota = *quota + more;
        }
        self.namespaces
            .entry(namespace.into())
            .or_default()
            .insert(annotation::MODELS.into(), rules.to_string());
    }

    /// What the other pods of its namespace leave to a pod, by their reservations and by the claims that come before it.
    pub fn model_quotas_for(&self, pod: &PodFacts) -> ModelQuotas {
        // A slip in the annotation must not lift the quotas.
        let none = || ModelRules(vec![ModelRule { pattern: None, quota: Some(Mib::ZERO) }]);
        let mut left = self.model_rules(&pod.namespace).unwrap_or_else(|_| none());
        if left.0.iter().all(|rule| rule.quota.is_none()) {
            return ModelQuotas::default();
        }
        for (node, spec) in self.nodes().filter_map(|node| Some((node, node.spec()?))) {
            let held = node.reservations();
            let held =
                held.filter(|held| held.namespace == pod.namespace && Some(held.id.as_str()) != pod.id());
            let claims = self.claims_against(node, pod);
            let claims = claims.filter(|claim| claim.namespace == pod.namespace && claim.is_a_waiters());
            let booked =
                held.flat_map(|held| held.cards.keys().filter_map(|uuid| Some((uuid, held.portion(uuid)?))));
            let claimed = claims
                .flat_map(|claim| claim.cards.keys().filter_map(|uuid| Some((uuid, claim.portion(uuid)?))));
            for (card, portion) in booked.chain(claimed).filter_map(|(uuid, it)| Some((spec.card(uuid)?, it)))
            {
                if let Some(quota) = left.position(&card.model).and_then(|at| left.0[at].quota.as_mut()) {
                    *quota = *quota - portion.charge(card.capacity_mib);
                }
            }
        }
        ModelQuotas(left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_however_it_is_spaced_and_the_star_stands_for_the_rest() {
        for text in ["*=1Gi,t4,A100=80Gi", " Tesla T4 ;\n a100 = 80Gi, , * = 1024Mi"] {
            let rules = ModelRules::parse(text).unwrap();
            let quotas = ["Tesla T4", "NVIDIA A100-SXM4-40GB", "NVIDIA L4"].map(|model| rules.quota(model));
            assert_eq!(quotas, [None, Some(Mib::gib(80)), Some(Mib::gib(1))], "{text}");
            assert_eq!(rules.allowed(), []);
        }
        assert_eq!(ModelRules::parse("T4, A100=0").unwrap().allowed().len(), 2);
    }

    #[test]
    fn a_slip_is_named() {
        for (text, cause) in [("A100=80", "unit"), ("A100: 80Gi", "is no model"), ("=8Gi", "is no model")] {
            let denial = ModelRules::parse(text).unwrap_err().0;
            assert!(denial.contains(cause), "{denial}");
        }
    }
}
