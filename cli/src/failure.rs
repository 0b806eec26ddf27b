//! Words an error for the person at the terminal: the cause once, and the next step.

use std::error::Error;

use kube::{client::AuthError, core::Status};

/// The error's context and cause in one line.
pub fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        if let Some(error) = cause.downcast_ref::<kube::Error>() {
            parts.push(describe_kube(error));
            break;
        }
        // Many errors already quote their source.
        let text = cause.to_string();
        if !parts.last().is_some_and(|last: &String| last.contains(&text)) {
            parts.push(text);
        }
    }
    parts.join(": ")
}

pub fn describe_kube(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => describe_status(status),
        kube::Error::Auth(error) => describe_login(error),
        kube::Error::Service(inner) if inner.is::<AuthError>() => {
            inner.downcast_ref().map_or_else(|| inner.to_string(), describe_login)
        }
        kube::Error::Service(_) | kube::Error::HyperError(_) => format!(
            "the API server does not answer ({}); check that `kubectl version` reaches it",
            root_cause(error)
        ),
        other => other.to_string(),
    }
}

/// Whether RBAC refused, and not an admission rule, which answers with the same code.
pub fn is_access_denied(status: &Status) -> bool {
    status.code == 403 && status.message.contains(" cannot ") && status.message.contains("User \"")
}

/// The same, for an error with any context.
pub fn lacks_right(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if is_access_denied(status))
}

fn describe_status(status: &Status) -> String {
    if status.code == 401 {
        "the cluster does not accept your login; log in again, then check with `kubectl auth whoami`"
            .to_owned()
    } else if is_access_denied(status) {
        let what = status.message.split_once("is forbidden: ").map_or(&*status.message, |(_, what)| what);
        format!("access denied: {what}; ask the cluster's administrator for that right")
    } else {
        status.message.trim().to_owned()
    }
}

fn describe_login(error: &AuthError) -> String {
    match error {
        AuthError::AuthExecStart(cause) => format!("{cause}; install that program or put it on PATH"),
        // Its output is left out because it may hold a token.
        AuthError::AuthExecRun { out, .. } => {
            let said = String::from_utf8_lossy(&out.stderr);
            format!("the login program failed ({}); log in to your cloud again. {}", out.status, said.trim())
        }
        AuthError::AuthExecParse(_) => "the login program did not print an ExecCredential".to_owned(),
        other => format!("{other}; log in again"),
    }
}

fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(code: u16, message: &str) -> anyhow::Error {
        anyhow::Error::new(kube::Error::Api(Status::failure(message, "").with_code(code).boxed()))
    }

    #[test]
    fn a_missing_right_is_named_and_an_admission_refusal_is_not_mistaken_for_one() {
        let rbac = refusal(403, r#"nodes is forbidden: User "ann" cannot list resource "nodes""#);
        assert_eq!(
            describe(&rbac.context("cannot list nodes")),
            "cannot list nodes: access denied: User \"ann\" cannot list resource \"nodes\"; \
             ask the cluster's administrator for that right"
        );
        let quota = r#"pods "a" is forbidden: exceeded quota: gpu"#;
        assert_eq!(describe(&refusal(403, quota)), quota);
        assert!(describe(&refusal(401, "Unauthorized")).contains("log in again"));
    }
}
