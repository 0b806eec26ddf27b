//! Reviews that change nothing: the opt-in guard, and early warnings for workloads.

use serde_json::{Value, json};
use vramshare_shared::{
    names::label,
    request::{self, Denial, Spellings},
    text::shorten,
};

use super::{Admission, Review, Verdict, open};

impl Admission {
    /// For pods in namespaces that have not opted in. Left alone, a sharing pod there would stay Pending, or run
    /// without a card, and never learn why.
    pub fn guard(&self, review: &Review) -> Verdict {
        match self.not_opted_in(review.object.clone(), review) {
            Some(denial) => {
                self.metrics.admission("not_opted_in");
                Verdict::Deny(denial)
            }
            None => Verdict::warn(Vec::new()),
        }
    }

    /// Says at `kubectl apply` what a workload's controller would otherwise bury in its events.
    pub fn preview(&self, review: &Review) -> Verdict {
        let read = template(review).map(|mut object| self.read(&open(&mut object, review)?.0));
        Verdict::warn(match read {
            Some(Ok(Some(asked))) => asked.warnings,
            Some(Err(denial)) => vec![foretell(&denial)],
            Some(Ok(None)) | None => Vec::new(),
        })
    }

    pub fn preview_guard(&self, review: &Review) -> Verdict {
        let denial = template(review).and_then(|object| self.not_opted_in(object, review));
        Verdict::warn(denial.iter().map(foretell).collect())
    }

    fn not_opted_in(&self, mut object: Value, review: &Review) -> Option<Denial> {
        // HAMi and KAI may still be serving the namespaces that have not opted in.
        let spellings = Spellings { hami: false, kai: false, ..self.settings.spellings };
        let (pod, ticket) = open(&mut object, review).ok()?;
        let is_sharing = ticket.is_some() || request::read(&pod, spellings) != Ok(None);
        let namespace = shorten(&review.namespace, 63).escape_debug().to_string();
        is_sharing.then(|| {
            Denial(format!(
                "the pod asks for a GPU share, but namespace {namespace} has not opted in to vramshare; run: \
                 kubectl label namespace {namespace} {}=true --overwrite",
                label::ENABLED
            ))
        })
    }
}

fn foretell(denial: &Denial) -> String {
    format!("this workload's pods will be denied: {denial}")
}

fn template(review: &Review) -> Option<Value> {
    let paths = ["/spec/template", "/spec/jobTemplate/spec/template"];
    let template = paths.into_iter().find_map(|path| review.object.pointer(path))?;
    Some(json!({"metadata": template.get("metadata").unwrap_or(&json!({})), "spec": template.get("spec")?}))
}
