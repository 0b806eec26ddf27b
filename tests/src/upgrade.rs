//! Upgrading and rolling back, by the steps of `docs/install.md`.

use anyhow::Result;
use jiff::Timestamp;

use crate::host::build::Build;
use crate::host::image::PRODUCT_REPOSITORY;
use crate::host::process::run;
use crate::local::control_plane::Access;
use crate::local::node::import_image;
use crate::{Cluster, Machine, RELEASE, SYSTEM_NAMESPACE};

impl Access {
    /// Returns once the upgrade is under way. Later commands use the new kubectl plugin.
    pub async fn upgrade(&mut self, nodes: &[Machine], to: &Build) -> Result<()> {
        // A tag of its own, so that the pods are replaced even where the old image had the same one.
        let tag = format!("{}-{}", to.tag, Timestamp::now().as_second());
        let names = [&to.tag, &tag].map(|tag| format!("{PRODUCT_REPOSITORY}:{tag}"));
        for node in nodes {
            import_image(*node, &to.image).await?;
            run(node.command("ctr").args(["--namespace=k8s.io", "images", "tag", "--force"]).args(&names))
                .await?;
        }
        self.path.insert(0, to.programs.clone());

        let apply = ["apply", "--server-side", "--force-conflicts", "-f"];
        run(self.command("kubectl").args(apply).arg(to.chart.join("crds"))).await?;
        let mut helm = self.command("helm");
        helm.args(["upgrade", RELEASE]).arg(&to.chart).args([
            "-n",
            SYSTEM_NAMESPACE,
            "--reset-then-reuse-values",
        ]);
        run(helm.args(["--set-string", &format!("image.tag={tag}")])).await.map(drop)
    }

    /// Returns once the rollback is under way. The CRD stays as it is.
    pub async fn roll_back(&self) -> Result<()> {
        run(self.command("helm").args(["rollback", RELEASE, "-n", SYSTEM_NAMESPACE])).await.map(drop)
    }

    /// `workload` is `deployment/vramshare-webhook` or `daemonset/vramshare-agent`.
    pub async fn wait_for_rollout(&self, workload: &str) -> Result<()> {
        let status = ["rollout", "status", workload, "-n", SYSTEM_NAMESPACE, "--timeout=5m"];
        run(self.command("kubectl").args(status)).await.map(drop)
    }
}

impl Cluster {
    /// [`Access::upgrade`] to this checkout.
    pub async fn upgrade(&self) -> Result<()> {
        self.spoil();
        let to = Build::of(None, self.running.spec.release, &self.running.parts.programs.runtime).await?;
        let nodes: Vec<_> = self.nodes().iter().map(|node| node.machine).collect();
        self.access().upgrade(&nodes, &to).await
    }
}
