//! Plays cert-manager, one step at a time, from the Issuers and Certificates that the chart made.

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair};
use serde_json::{Value, json};
use vramshare_dev::{Cluster, SYSTEM_NAMESPACE, run_with_input};

pub struct CertManager(Cluster);

impl CertManager {
    pub async fn install(cluster: &Cluster) -> Result<Self> {
        let crds = include_str!("cert-manager-crds.yaml");
        run_with_input(cluster.command("kubectl").args(["apply", "--filename=-"]), crds).await?;
        let served = async || Ok(cluster.client().list_api_group_resources("cert-manager.io/v1").await?);
        cluster.wait_for("cert-manager's API", served).await?;
        Ok(Self(cluster.clone()))
    }

    /// Issues or renews a Certificate, and writes its Secret.
    pub async fn issue(&self, name: &str) -> Result<()> {
        self.issue_until(name, 2099).await
    }

    pub async fn issue_until(&self, name: &str, year: i32) -> Result<()> {
        let spec = self.spec("Certificate", name).await?;
        let secret = text(&spec["secretName"])?;
        let key = match self.entry(secret, "tls.key").await {
            Ok(key) if spec["privateKey"]["rotationPolicy"] == "Never" => KeyPair::from_pem(&key)?,
            _ => KeyPair::generate()?,
        };
        let names: Option<Vec<String>> = serde_json::from_value(spec["dnsNames"].clone())?;
        let mut params = CertificateParams::new(names.unwrap_or_default())?;
        params.distinguished_name = DistinguishedName::new();
        if let Some(common_name) = spec["commonName"].as_str() {
            params.distinguished_name.push(DnType::CommonName, common_name);
        }
        if spec["isCA"] == true {
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        }
        params.serial_number = Some(u64::from(rand::random::<u32>()).into());
        params.not_before = rcgen::date_time_ymd(2020, 1, 1);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);

        let issuer = self.spec("Issuer", text(&spec["issuerRef"]["name"])?).await?;
        let (certificate, authority) = if issuer["selfSigned"].is_object() {
            let own = params.self_signed(&key)?.pem();
            (own.clone(), own)
        } else {
            let holder = text(&issuer["ca"]["secretName"])?;
            let authority = self.entry(holder, "tls.crt").await?;
            let signer = KeyPair::from_pem(&self.entry(holder, "tls.key").await?)?;
            (params.signed_by(&key, &Issuer::from_ca_cert_pem(&authority, signer)?)?.pem(), authority)
        };
        let object = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "kubernetes.io/tls",
            "metadata": {"name": secret, "annotations": {"cert-manager.io/certificate-name": name}},
            "stringData": {"tls.crt": certificate, "tls.key": key.serialize_pem(), "ca.crt": authority},
        });
        self.secrets()
            .patch(secret, &PatchParams::apply("cert-manager").force(), &Patch::Apply(object))
            .await?;
        Ok(())
    }

    /// The CA injector's step. Before version 1.19 it replaces the bundle; since, it merges.
    pub async fn inject(&self, merge: bool) -> Result<()> {
        let api = self.0.api::<MutatingWebhookConfiguration>();
        let mut configuration = api.get("vramshare").await?;
        let source = configuration.annotations().get("cert-manager.io/inject-ca-from");
        let name = source.and_then(|source| source.strip_prefix(&format!("{SYSTEM_NAMESPACE}/")));
        let spec = self.spec("Certificate", name.context("the chart asks for no injection")?).await?;
        let authority = self.entry(text(&spec["secretName"])?, "ca.crt").await?;
        for webhook in configuration.webhooks.iter_mut().flatten() {
            let kept = webhook.client_config.ca_bundle.take().filter(|_| merge).unwrap_or_default();
            webhook.client_config.ca_bundle = Some(ByteString([&kept.0, authority.as_bytes()].concat()));
        }
        api.replace("vramshare", &PostParams::default(), &configuration).await?;
        Ok(())
    }

    async fn spec(&self, kind: &str, name: &str) -> Result<Value> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("cert-manager.io", "v1", kind));
        let api = Api::<DynamicObject>::namespaced_with(self.0.client(), SYSTEM_NAMESPACE, &resource);
        Ok(api.get(name).await?.data["spec"].take())
    }

    fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.0.client(), SYSTEM_NAMESPACE)
    }

    async fn entry(&self, secret: &str, key: &str) -> Result<String> {
        let entry = self.secrets().get(secret).await?.data.and_then(|mut data| data.remove(key));
        Ok(String::from_utf8(entry.with_context(|| format!("Secret {secret} has no {key}"))?.0)?)
    }
}

fn text(value: &Value) -> Result<&str> {
    value.as_str().context("the chart left out a field that cert-manager requires")
}
