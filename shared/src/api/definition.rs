//! The CustomResourceDefinition of the `GpuNode`.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube_core::CustomResourceExt;

use super::gpu_node::GpuNode;

impl GpuNode {
    /// The CRD. Its status is no subresource, so that one write covers the spec and the totals.
    pub fn definition() -> CustomResourceDefinition {
        let mut definition = Self::crd();
        for version in &mut definition.spec.versions {
            version.subresources = None;
            version
                .schema
                .iter_mut()
                .flat_map(|schema| &mut schema.open_api_v3_schema)
                .for_each(use_signed_formats);
        }
        definition
    }
}

/// The API server knows no unsigned formats, and warns of each at install.
fn use_signed_formats(schema: &mut JSONSchemaProps) {
    if schema.type_.as_deref() == Some("integer") {
        schema.format = Some("int64".into());
    }
    schema.properties.iter_mut().flat_map(|fields| fields.values_mut()).for_each(use_signed_formats);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        use_signed_formats(item);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(value)) = &mut schema.additional_properties {
        use_signed_formats(value);
    }
}
