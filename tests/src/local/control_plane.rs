//! etcd, the API server, the scheduler and the controller manager.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::forward::Forward;
use super::machine::{Machine, Owner};
use super::pki::{Authority, new_key};
use crate::host::cache::Programs;
use crate::wait::until;

/// The bridge's address on the nodes' network.
pub(crate) const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
/// The first Service address. The bridge carries it too, so pods reach the API server with no kube-proxy.
const KUBERNETES_SERVICE: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);
const KUBECONFIG: &str = "/etc/kubernetes/admin.conf";

pub const ETCD: &str = "etcd";
pub const API_SERVER: &str = "kube-apiserver";
pub const SCHEDULER: &str = "kube-scheduler";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";

pub(crate) struct ControlPlane {
    pub machine: Machine,
    pub owner: Owner,
    pub authority: Authority,
    api: Forward,
}

/// All that a program on the host needs to work with a cluster as its administrator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Access {
    pub control_plane: Machine,
    /// Put before `PATH`.
    pub path: Vec<PathBuf>,
}

impl Access {
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut path = std::ffi::OsString::new();
        for folder in &self.path {
            path.extend([folder.as_os_str(), ":".as_ref()]);
        }
        path.push(env::var_os("PATH").unwrap_or_default());
        let mut command = self.control_plane.command_on_network(program);
        command.env("PATH", path).env("KUBECONFIG", self.control_plane.path(KUBECONFIG));
        // Caches go with the cluster, not into the user's home.
        for name in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            command.env(name, self.control_plane.path("/root").join(name.to_lowercase()));
        }
        // No proxy can be reached from the cluster's network.
        for name in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command
    }
}

impl ControlPlane {
    /// Returns once the API server is ready. `extra` holds further flags, each with the program that it is for.
    pub async fn start(programs: &Programs, extra: &[(String, String)]) -> Result<Self> {
        let (machine, owner) = Machine::start("control-plane", None, &[]).await?;
        machine
            .shell(&format!(
                "ip link add cluster address 02:00:00:00:00:01 type bridge
                 ip address add {GATEWAY}/24 dev cluster
                 ip address add {KUBERNETES_SERVICE}/32 dev cluster
                 ip link set cluster up"
            ))
            .await?;
        let api = Forward::start(machine, SocketAddr::from((GATEWAY, 443))).await?;
        let plane = Self { machine, owner, authority: Authority::new()?, api };
        plane.write_credentials()?;

        let spawn = async |name: &str, flags: &str| {
            let folder = if name == ETCD { &programs.etcd } else { &programs.kubernetes };
            let extra = extra.iter().filter(|(program, _)| program == name).map(|(_, flag)| flag.as_str());
            machine
                .spawn(name, folder.join(name), &flags.split_whitespace().chain(extra).collect::<Vec<_>>())
                .await
        };
        spawn(ETCD, "--data-dir=/var/lib/etcd --logger=zap --log-level=warn").await?;
        spawn(API_SERVER, &api_server_flags()).await?;
        plane.wait_for_api_server(false).await?;
        let client = format!(
            "--kubeconfig={KUBECONFIG} --leader-elect=false --secure-port=0 \
             --kube-api-qps=2000 --kube-api-burst=4000"
        );
        spawn(SCHEDULER, &client).await?;
        let signing = "--root-ca-file=/etc/kubernetes/ca.crt \
                       --service-account-private-key-file=/etc/kubernetes/tokens.key";
        spawn(CONTROLLER_MANAGER, &format!("{client} {signing}")).await?;
        Ok(plane)
    }

    fn write_credentials(&self) -> Result<()> {
        let (gateway, service) = (GATEWAY.to_string(), KUBERNETES_SERVICE.to_string());
        let hosts = [&gateway, &service, "127.0.0.1", "kubernetes.default.svc"];
        let server = self.authority.issue(API_SERVER, "system:masters", &hosts)?;
        let admin = self.authority.issue("admin", "system:masters", &[])?;
        let tokens = new_key()?;
        for (name, content) in [
            ("ca.crt", self.authority.certificate()),
            ("server.crt", server.certificate),
            ("server.key", server.key),
            ("tokens.key", tokens.serialize_pem()),
            ("tokens.pub", tokens.public_key_pem()),
        ] {
            self.machine.write(format!("/etc/kubernetes/{name}"), content)?;
        }
        // Loopback, so that a copy that is used outside the cluster's network can reach nobody else's host.
        self.machine.write(KUBECONFIG, self.authority.kubeconfig("https://127.0.0.1", &admin).to_string())?;
        // helm warns of a kubeconfig that others can read.
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
        Ok(fs::set_permissions(self.machine.path(KUBECONFIG), private)?)
    }

    /// The administrator's configuration, for clients in this process.
    pub async fn config(&self) -> Result<Config> {
        let kubeconfig = Kubeconfig::read_from(self.machine.path(KUBECONFIG))?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        config.cluster_url = format!("https://{}", self.api.address).parse()?;
        config.proxy_url = None;
        Ok(config)
    }

    /// A client that is tied to the caller's runtime.
    pub async fn client(&self) -> Result<Client> {
        Ok(Client::try_from(self.config().await?)?)
    }

    pub async fn wait_for_api_server(&self, restarted: bool) -> Result<()> {
        // Every container competes with these two as an equal, where a real control plane has CPUs of its own.
        // A host that refuses the priority only makes the cluster slower.
        for pid in [ETCD, API_SERVER].into_iter().filter_map(|name| self.machine.service_pid(name)) {
            let _ = fs::write(self.machine.path(format!("/proc/{pid}/autogroup")), "-10");
        }
        // After a restart the roles are there already, and rechecking them one by one is slow under load.
        let url = if restarted { "/readyz?exclude=poststarthook/rbac/bootstrap-roles" } else { "/readyz" };
        let client = self.client().await?;
        until("the API server to be ready", Duration::from_secs(120), async || {
            Ok(client.request_text(http::Request::get(url).body(Vec::new())?).await.map(drop)?)
        })
        .await
        .with_context(|| {
            let log = |name| crate::host::process::tail(&self.machine.service_log(name), 15);
            format!("etcd said:\n{}\nthe API server said:\n{}", log(ETCD), log(API_SERVER))
        })
    }
}

fn api_server_flags() -> String {
    // Aggregator routing sends webhook calls straight to a Service's endpoints.
    format!(
        "--etcd-servers=http://127.0.0.1:2379 --advertise-address={GATEWAY} --secure-port=443
         --service-cluster-ip-range=10.96.0.0/16 --enable-aggregator-routing --allow-privileged
         --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction
         --client-ca-file=/etc/kubernetes/ca.crt
         --tls-cert-file=/etc/kubernetes/server.crt --tls-private-key-file=/etc/kubernetes/server.key
         --kubelet-client-certificate=/etc/kubernetes/server.crt --kubelet-client-key=/etc/kubernetes/server.key
         --kubelet-preferred-address-types=InternalIP
         --service-account-issuer=https://kubernetes.default.svc
         --service-account-key-file=/etc/kubernetes/tokens.pub
         --service-account-signing-key-file=/etc/kubernetes/tokens.key"
    )
}
