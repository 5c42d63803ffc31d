//! Serves `GET /metrics`. Anyone who can reach the port may ask, so a scrape's cost is bounded.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpud_proto::Fault;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::access::privacy::{Viewer, Visible};
use crate::api::service::Service;
use crate::config::Config;
use crate::telemetry::metrics;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A connection beyond this closes the oldest, so that slow clients cannot keep others out.
const MOST_CONNECTIONS: usize = 32;
/// Longer than a status waits for a hung driver.
const CONNECTION_TIME: Duration = Duration::from_secs(15);
const PAGE_LIFE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(5);

type Page = Result<String, Fault>;

#[derive(Clone)]
struct Scraper {
    service: Service,
    last: Arc<Mutex<Option<(Instant, Page)>>>,
}

/// Listens wherever the config says, and follows its reloads.
pub async fn serve(service: Service, mut config: watch::Receiver<Config>) {
    // The port may be meant for a daemon on another socket, which an import must not keep from it.
    service.standby.claimed().await;
    let scraper = Scraper { service, last: Arc::default() };
    loop {
        let address = config.borrow().metrics;
        let listening = async {
            match address {
                Some(address) => scraper.accept(bind(address).await).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = listening => {}
            changed = config.wait_for(|new| new.metrics != address) => if changed.is_err() { return },
        }
    }
}

/// Any user can take a port, and that must not keep the daemon from starting.
async fn bind(address: SocketAddr) -> TcpListener {
    let mut is_first = true;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                tracing::info!(address = %listener.local_addr().unwrap_or(address), "metrics are on");
                return listener;
            }
            Err(error) if std::mem::take(&mut is_first) => {
                tracing::error!(%address, %error, "cannot listen for metrics; trying until it works");
            }
            Err(_) => {}
        }
        sleep(RETRY).await;
    }
}

impl Scraper {
    async fn accept(&self, listener: TcpListener) {
        let mut open = VecDeque::<AbortHandle>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|task| !task.is_finished());
            if open.len() >= MOST_CONNECTIONS {
                open.pop_front().iter().for_each(AbortHandle::abort);
            }
            let task = tokio::spawn(timeout(CONNECTION_TIME, self.clone().converse(stream)));
            open.push_back(task.abort_handle());
            // Lets a flood's descriptors close before more are opened.
            tokio::task::yield_now().await;
        }
    }

    async fn converse(self, stream: TcpStream) -> io::Result<()> {
        let answer = hyper::service::service_fn(|request| self.answer(request));
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).max_buf_size(16 << 10);
        http.serve_connection(TokioIo::new(stream), answer).await.map_err(io::Error::other)
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let (status, body) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => match self.page().await {
                Ok(page) => (StatusCode::OK, page),
                Err(fault) => (StatusCode::SERVICE_UNAVAILABLE, format!("{fault}\n")),
            },
            (_, "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
            _ => (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".into()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let kind = if status.is_success() { OPEN_METRICS } else { "text/plain" };
        response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
        Ok(response)
    }

    /// The page is made in a task of its own, so that a client that hangs up and asks again does
    /// not start a second one.
    async fn page(&self) -> Page {
        let failed = |error| Fault::system("make the metrics", error);
        let (mut last, service) = (self.last.clone().lock_owned().await, self.service.clone());
        if let Some((_, page)) = last.as_ref().filter(|(made, _)| made.elapsed() < PAGE_LIFE) {
            return page.clone();
        }
        let making = tokio::spawn(async move {
            let status = service.status().await?.seen_by(Viewer::Anyone);
            // Looking up a user can wait for a directory server.
            let page = tokio::task::spawn_blocking(move || metrics::render(&status)).await;
            last.insert((Instant::now(), page.map_err(failed))).1.clone()
        });
        making.await.map_err(failed)?
    }
}
