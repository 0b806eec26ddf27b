//! HTTP and TLS. Handlers only unwrap a review and wrap its verdict.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{FromRequest, Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::map_response,
    response::Response,
    routing::{get, post},
    serve::Listener,
};
use futures::StreamExt;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::sync::CancellationToken;
use tracing::debug;
use vramshare_certs::Certificates;

use crate::{
    admission::{Admission, Review, Verdict},
    cache::Cache,
    metrics::Metrics,
};

/// The API server takes objects of up to 3 MiB, so no true review is larger.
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

    fn readiness(&self) -> (StatusCode, &'static str) {
        match self.certificates.get() {
            _ if self.is_draining() => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
            None => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the caches and the certificate\n"),
            Some(_) => (StatusCode::OK, "ok\n"),
        }
    }
}

pub async fn serve_status(
    listener: TcpListener,
    lifecycle: Arc<Lifecycle>,
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
) {
    let scrape = move |State(lifecycle): State<Arc<Lifecycle>>| async move {
        let text = metrics.render(&cache, lifecycle.certificates.get().map(Certificates::not_after));
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    };
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async |State(lifecycle): State<Arc<Lifecycle>>| lifecycle.readiness()))
        .route("/metrics", get(scrape));
    axum::serve(listener, routes.with_state(lifecycle)).await.ok();
}

pub async fn serve_admission(
    listener: TcpListener,
    tls: Arc<rustls::ServerConfig>,
    admission: Admission,
    lifecycle: Arc<Lifecycle>,
    stop: CancellationToken,
) {
    type Shared = State<Arc<Admission>>;
    let mutate = async |State(admission): Shared, review: Review| {
        Json(admission.mutate(&review).await.answer(&review))
    };
    let judge = |judge: fn(&Admission, &Review) -> Verdict| {
        post(async move |State(admission): Shared, review: Review| {
            Json(judge(&admission, &review).answer(&review))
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
        .route("/scheduler", judge(Admission::rename_scheduler))
        .route("/guard", judge(Admission::guard))
        .route("/workloads", judge(Admission::preview))
        .route("/workloads/guard", judge(Admission::preview_guard))
        .layer(map_response(close_when_draining))
        .with_state(Arc::new(admission));
    let listener =
        TlsListener { tcp: listener, acceptor: TlsAcceptor::from(tls), handshakes: JoinSet::new() };
    axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await.ok();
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

/// Handshakes run side by side, so that a client that stalls in one holds up nobody else.
struct TlsListener {
    tcp: TcpListener,
    acceptor: TlsAcceptor,
    handshakes: JoinSet<io::Result<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            tokio::select! {
                (stream, peer) = Listener::accept(&mut self.tcp) => {
                    let acceptor = self.acceptor.clone();
                    self.handshakes.spawn(async move {
                        stream.set_nodelay(true)?;
                        Ok((tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??, peer))
                    });
                }
                Some(Ok(handshake)) = self.handshakes.join_next() => match handshake {
                    Ok(connection) => return connection,
                    Err(error) => debug!(%error, "a TLS handshake failed"),
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.tcp.local_addr()
    }
}
