//! HTTP and TLS. Handlers only unwrap a review and wrap its verdict.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, FromRequest, Path, Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::map_response,
    response::Response,
    routing::{get, post, put},
    serve::ListenerExt,
};
use futures::StreamExt;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use vramshare_certs::Certificates;
use vramshare_runtime::probes;
use vramshare_shared::Settings;

use crate::{
    admission::{Review, Reviewer, Verdict},
    cache::Cache,
    metrics::Metrics,
    tenants::Tenants,
};

/// The API server takes objects of up to 3 MiB, so no true review of a create is larger. That of an update can be, and its
/// hook fails open.
const MAX_REVIEW_BYTES: usize = 4 << 20;
const MAX_DISCARDED_BYTES: usize = 64 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Lifecycle {
    certificates: OnceLock<Certificates>,
    draining: AtomicBool,
}

impl Lifecycle {
    pub fn serve(&self, certificates: Certificates) {
        self.certificates.get_or_init(|| certificates);
    }

    pub fn drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
    }

    fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    fn why_unready(&self) -> Option<&'static str> {
        match self.certificates.get() {
            _ if self.is_draining() => Some("draining"),
            None => Some("waiting for the caches and the certificate"),
            Some(_) => None,
        }
    }
}

pub async fn serve_status(
    listener: TcpListener,
    lifecycle: Arc<Lifecycle>,
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
    settings: Settings,
) {
    let probed = lifecycle.clone();
    let scrape =
        move || metrics.render(&cache, &settings, lifecycle.certificates.get().map(Certificates::not_after));
    axum::serve(listener, probes::routes(move || probed.why_unready(), scrape)).await.ok();
}

pub async fn serve_admission(
    listener: TcpListener,
    tls: Arc<rustls::ServerConfig>,
    reviewer: Reviewer,
    tenants: Tenants,
    lifecycle: Arc<Lifecycle>,
    stop: CancellationToken,
) {
    type Shared = State<Arc<Reviewer>>;
    let mutate =
        async |State(reviewer): Shared, review: Review| Json(reviewer.mutate(&review).await.answer(&review));
    let check_binding = async |State(reviewer): Shared, review: Review| {
        Json(reviewer.check_binding(&review).await.answer(&review))
    };
    let queue_binding = async |State(reviewer): Shared, review: Review| {
        Json(reviewer.queue_binding(&review).await.answer(&review))
    };
    let judge = |judge: fn(&Reviewer, &Review) -> Verdict| {
        post(async move |State(reviewer): Shared, review: Review| {
            Json(judge(&reviewer, &review).answer(&review))
        })
    };
    // A connection that is closed while idle can lose a review that is just being sent. While draining, each
    // answer closes its connection instead.
    let close_when_draining = move |mut response: Response| {
        if lifecycle.is_draining() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        std::future::ready(response)
    };
    let routes = Router::new()
        .route("/mutate", post(mutate))
        .route("/bindings", post(check_binding))
        .route("/bindings/queued", post(queue_binding))
        // During an upgrade the replicas of both releases must answer at one path.
        .route("/scheduler", judge(Reviewer::without_share))
        .route("/updates", judge(Reviewer::update))
        .route("/guard", judge(Reviewer::guard))
        .route("/workloads", judge(Reviewer::preview))
        .route("/workloads/guard", judge(Reviewer::preview_guard))
        .merge(for_tenants(tenants))
        .layer(map_response(close_when_draining))
        .with_state(Arc::new(reviewer));
    // Handshakes run side by side, so a client that stalls in one holds up nobody else.
    let listener = tls_listener::builder(TlsAcceptor::from(tls))
        .handshake_timeout(HANDSHAKE_TIMEOUT)
        .listen(listener)
        .tap_io(|connection| _ = connection.get_ref().0.set_nodelay(true));
    axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await.ok();
}

/// Tenants may get and put through the service proxy. They may not post, which keeps them from the reviews.
fn for_tenants<S>(tenants: Tenants) -> Router<S> {
    type Shared = State<Arc<Tenants>>;
    type Namespace = Path<(String, String)>;
    let usage = async |State(tenants): Shared, Path(uids): Path<String>| Json(tenants.shares(&uids).await);
    let room =
        async |State(tenants): Shared, Path((name, uid)): Namespace| tenants.room(name, &uid).await.map(Json);
    let explain = async |State(tenants): Shared, Path((name, uid)): Namespace, Json(question)| {
        tenants.explain(name, &uid, question).await.map(Json)
    };
    Router::new()
        .route("/usage/{uids}", get(usage))
        .route("/namespaces/{name}/{uid}/room", get(room))
        .route("/namespaces/{name}/{uid}/explain", put(explain))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(tenants))
}

impl<S: Send + Sync> FromRequest<S> for Review {
    type Rejection = (StatusCode, String);

    async fn from_request(request: Request, _: &S) -> Result<Self, Self::Rejection> {
        let mut chunks = request.into_body().into_data_stream();
        let (mut body, mut length) = (Vec::new(), 0);
        // An oversized body is read on for a while and thrown away: a client that is cut off while it sends
        // sees a broken connection, and not the reason.
        let read = async {
            while let Some(Ok(chunk)) = chunks.next().await.filter(|_| length <= MAX_DISCARDED_BYTES) {
                length += chunk.len();
                if length <= MAX_REVIEW_BYTES {
                    body.extend_from_slice(&chunk);
                }
            }
        };
        let is_late = tokio::time::timeout(READ_TIMEOUT, read).await.is_err();
        if length > MAX_REVIEW_BYTES {
            let message = format!("the review is larger than the limit of {} MiB\n", MAX_REVIEW_BYTES >> 20);
            return Err((StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        if is_late {
            return Err((StatusCode::REQUEST_TIMEOUT, "the review did not arrive in time\n".into()));
        }
        Review::parse(&body).map_err(|error| {
            (
                StatusCode::BAD_REQUEST,
                format!("the body is not an admission.k8s.io/v1 AdmissionReview: {error}\n"),
            )
        })
    }
}
