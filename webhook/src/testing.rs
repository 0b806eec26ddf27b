//! A fake API server, under the real client.

use http::{Request, Response};
use kube::{Client, client::Body};
use serde_json::{Value, json};

/// `answer` gets the method and the path, as in `GET /api/v1/nodes/a`, and the body.
pub fn client<F>(answer: impl Fn(String, Value) -> F + Clone + Send + 'static) -> Client
where
    F: Future<Output = (u16, Value)> + Send,
{
    let serve = move |request: Request<Body>| {
        let answer = answer.clone();
        async move {
            let line = format!("{} {}", request.method(), request.uri().path());
            let body = request.into_body().collect_bytes().await.unwrap();
            let (code, body) = answer(line, serde_json::from_slice(&body).unwrap_or_default()).await;
            Response::builder().status(code).body(Body::from(body.to_string().into_bytes()))
        }
    };
    Client::new(tower::service_fn(serve), "default")
}

/// A failure, as the API server words it.
pub fn reply(code: u16, reason: &str) -> (u16, Value) {
    (code, json!({"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": reason}))
}
