//! An order's pod, written in the order's spelling.

use serde_json::json;

use super::journal;
use super::order::{Hindrance, Kind, ORDER_LABEL, Order, Rank, Size, Spelling};
use crate::TestPod;

impl Order {
    pub fn pod(&self, name: &str) -> TestPod {
        let class = (self.rank != Rank::Usual).then(|| format!("{:?}", self.rank).to_lowercase());
        // A network of its own would be much of a pod's cost, and has no bearing on its cards.
        let mut pod = TestPod::new(name)
            .label(ORDER_LABEL, &self.number.to_string())
            .label("chaos/has-budget", &self.has_budget.to_string())
            .spec(json!({"hostNetwork": true, "priorityClassName": class}));
        for (name, size) in self.need.containers() {
            pod = match name {
                "main" => pod,
                "init" => pod.init_container(name),
                _ => pod.container(name),
            };
            pod = self.resources(journal::keep(pod, self, name), size);
        }
        pod = match self.hindrance {
            Some(Hindrance::NeverTried) => pod.spec(json!({"schedulerName": "misspelt"})),
            Some(Hindrance::Notebook) => pod.spec(json!({"restartPolicy": "OnFailure"})),
            Some(Hindrance::TooLarge) | None => pod,
        };
        if let Some(node) = &self.need.node {
            pod = pod.on_node(node);
        }
        match self.spelling {
            Spelling::Native | Spelling::Aliyun => self.annotations(pod),
            Spelling::KubeShare => self.kubeshare_labels(pod),
            Spelling::Hami => self.hami_annotations(pod),
            Spelling::Kai => self.kai_annotations(pod),
        }
    }

    fn resources(&self, pod: TestPod, size: Size) -> TestPod {
        let hami = |pod: TestPod, key, amount: u64| {
            pod.limit("nvidia.com/gpu", &self.need.cards.to_string()).limit(key, &amount.to_string())
        };
        match (self.spelling, size) {
            (Spelling::Native, Size::Gib(gib)) => pod.gpu_mem(&format!("{gib}Gi")),
            (Spelling::Aliyun, Size::Gib(gib)) => pod.aliyun(gib),
            (Spelling::Hami, Size::Gib(gib)) => hami(pod, "nvidia.com/gpumem", gib * 1024),
            (Spelling::Hami, Size::Percent(percent)) => hami(pod, "nvidia.com/gpumem-percentage", percent),
            _ => pod,
        }
    }

    fn annotations(&self, pod: TestPod) -> TestPod {
        let (need, group) = (&self.need, self.kind == Kind::Group);
        let fraction =
            if let Size::Percent(percent) = need.size { Some(format!("{percent}%")) } else { None };
        pod.merge(json!({"metadata": {"annotations": {
            "vramshare.io/fraction": fraction,
            "vramshare.io/cards": (need.cards > 1).then(|| need.cards.to_string()),
            "vramshare.io/isolated": need.isolated.then_some("true"),
            "vramshare.io/models": need.model,
            "vramshare.io/uuids": need.uuid,
            "vramshare.io/avoid-uuids": need.avoid_uuid,
            "vramshare.io/group": group.then(|| self.name()),
            "vramshare.io/group-size": group.then(|| self.pods.to_string()),
        }}}))
    }

    fn kubeshare_labels(&self, pod: TestPod) -> TestPod {
        let (need, group) = (&self.need, self.kind == Kind::Group);
        let (share, bytes) = match need.size {
            Size::Gib(gib) => (0.1, Some((gib << 30).to_string())),
            Size::Percent(percent) => ((percent * need.cards as u64) as f64 / 100.0, None),
        };
        pod.spec(json!({"schedulerName": "kubeshare-scheduler"})).merge(json!({"metadata": {"labels": {
            "sharedgpu/gpu_request": share.to_string(),
            "sharedgpu/gpu_limit": share.to_string(),
            "sharedgpu/gpu_mem": bytes,
            "sharedgpu/gpu_model": need.model.map(|model| model.replace(' ', "-")),
            "sharedgpu/group_name": group.then(|| self.name()),
            "sharedgpu/group_headcount": group.then(|| self.pods.to_string()),
            "sharedgpu/group_threshold": group.then_some("1.0"),
        }}}))
    }

    fn hami_annotations(&self, pod: TestPod) -> TestPod {
        pod.merge(json!({"metadata": {"annotations": {
            "nvidia.com/use-gputype": self.need.model,
            "nvidia.com/nouse-gpuuuid": self.need.avoid_uuid,
        }}}))
    }

    fn kai_annotations(&self, pod: TestPod) -> TestPod {
        let (key, amount) = match self.need.size {
            Size::Gib(gib) => ("gpu-memory", (gib * 1024).to_string()),
            Size::Percent(percent) => ("gpu-fraction", (percent as f64 / 100.0).to_string()),
        };
        pod.spec(json!({"schedulerName": "kai-scheduler"}))
            .annotation(key, &amount)
            .annotation("gpu-fraction-num-devices", &self.need.cards.to_string())
    }
}
