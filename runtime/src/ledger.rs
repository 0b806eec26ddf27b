//! The request that writes a ledger.

use http::{HeaderValue, header::ACCEPT};
use kube::{
    Client, Resource, ResourceExt,
    api::PostParams,
    core::{PartialObjectMeta, Request},
};
use vramshare_shared::api::{Decoded, GpuNode};

const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

/// As [`kube::Api::replace`], but the API server neither looks for misspelt fields nor sends the ledger back.
pub async fn replace(client: &Client, mut ledger: GpuNode) -> kube::Result<GpuNode> {
    let body = serde_json::to_vec(&ledger).map_err(kube::Error::SerdeError)?;
    let request =
        Request::new(GpuNode::url_path(&(), None)).replace(&ledger.name_any(), &PostParams::default(), body);
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    request.headers_mut().insert(ACCEPT, HeaderValue::from_static(METADATA_ONLY));
    let uri = format!("{}?fieldValidation=Ignore", request.uri().path());
    *request.uri_mut() = uri.parse().map_err(|error| kube::Error::HttpError(http::Error::from(error)))?;
    ledger.metadata = client.request::<Decoded<PartialObjectMeta<GpuNode>>>(request).await?.object.metadata;
    Ok(ledger)
}
