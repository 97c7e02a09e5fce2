//! Turns names into addresses, without letting a slow name server hold up every connection.
//!
//! A lookup outlives the caller that began it, so a retry finds its answer. A name that has been looked up before waits
//! only briefly for a new answer, and otherwise takes the last one.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::fork::PerProcess;

/// How long a known name waits for its new answer. A healthy name server is quicker, so a host that moved is found at once.
const PATIENCE: Duration = Duration::from_millis(50);
/// A lookup that takes this long is worth a line in the log.
const SLOW: Duration = Duration::from_secs(1);
const MAX_NAMES: usize = 1 << 14;

type Addresses = Arc<[SocketAddr]>;
type Lookup = Shared<BoxFuture<'static, Result<Addresses, Arc<io::Error>>>>;
type LookUp = dyn Fn(&str) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync;

pub struct Resolver {
    look_up: Box<LookUp>,
    names: Mutex<BTreeMap<String, Name>>,
}

struct Name {
    /// The answer before that of `latest`.
    known: Option<Addresses>,
    latest: Lookup,
    began: Instant,
}

impl Name {
    fn last_answer(&self) -> Option<Addresses> {
        self.latest
            .clone()
            .now_or_never()
            .filter(is_conclusive)
            .map_or_else(|| self.known.clone(), Result::ok)
    }
}

impl Resolver {
    /// `look_up` begins the lookup of a host, which must go on whether or not its future is polled. It fails with `NotFound`
    /// if the name does not exist.
    pub fn new(
        look_up: impl Fn(&str) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync + 'static,
    ) -> Self {
        Self { look_up: Box::new(look_up), names: Mutex::default() }
    }

    /// This process's resolver, which asks the C library.
    pub(super) fn system() -> Arc<Self> {
        // A forked child lacks the threads of its parent's lookups.
        static SYSTEM: PerProcess<Arc<Resolver>> =
            PerProcess::new(|| Arc::new(Resolver::new(look_up_on_a_thread)));
        SYSTEM.get().clone()
    }

    /// Looks up the host of `address`, unless it has been found before.
    pub async fn learn(&self, address: &str) -> io::Result<()> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let is_known = self.names.lock().get(host).is_some_and(|name| name.last_answer().is_some());
        if is_known { Ok(()) } else { self.resolve(address).await.map(drop) }
    }

    /// `address` is `HOST:PORT`.
    pub async fn resolve(&self, address: &str) -> io::Result<Vec<SocketAddr>> {
        if let Ok(literal) = address.parse() {
            return Ok(vec![literal]);
        }
        let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = parts.ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("{address:?} is not HOST:PORT"))
        })?;
        let found = match self.begin(host) {
            (None, lookup, _) => lookup.await,
            (Some(known), lookup, began) => match timeout_at(began + PATIENCE, lookup).await {
                Ok(answer) if is_conclusive(&answer) => answer,
                _ => Ok(known),
            },
        };
        let mut found = found.map_err(|error| io::Error::other(format!("{host}: {error}")))?.to_vec();
        found.iter_mut().for_each(|address| address.set_port(port));
        Ok(found)
    }

    /// Returns the last answer, a lookup that was running at the time of the call, and when that began.
    fn begin(&self, host: &str) -> (Option<Addresses>, Lookup, Instant) {
        let (mut names, mut known) = (self.names.lock(), None);
        if let Some(name) = names.get(host) {
            known = name.last_answer();
            if name.latest.peek().is_none() {
                return (known, name.latest.clone(), name.began);
            }
        } else if names.len() >= MAX_NAMES {
            let oldest = names.iter().min_by_key(|(_, name)| name.began).map(|(host, _)| host.clone());
            oldest.and_then(|host| names.remove(&host));
        }
        let lookup = (self.look_up)(host).map(|answer| answer.map(Addresses::from).map_err(Arc::new));
        let (latest, began) = (lookup.boxed().shared(), Instant::now());
        names.insert(host.into(), Name { known: known.clone(), latest: latest.clone(), began });
        (known, latest, began)
    }
}

/// Whether an answer replaces the one before. A name server's failure does not, but a name that is gone must be forgotten,
/// since its address may go to another host.
fn is_conclusive(answer: &Result<Addresses, Arc<io::Error>>) -> bool {
    answer.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
}

/// A runtime would wait for its own blocking threads when it shuts down.
fn look_up_on_a_thread(host: &str) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> {
    let ((sender, answer), host) = (oneshot::channel(), host.to_owned());
    let work = move || drop(sender.send(look_up(&host)));
    let started = std::thread::Builder::new().name("shardwell-dns".into()).spawn(work).map(drop);
    Box::pin(async move {
        started?;
        answer.await.map_err(io::Error::other)?
    })
}

fn look_up(host: &str) -> io::Result<Vec<SocketAddr>> {
    static SLOW_NOTICE: std::sync::Once = std::sync::Once::new();
    let began = std::time::Instant::now();
    let answer = (host, 0).to_socket_addrs();
    if let took = began.elapsed()
        && took >= SLOW
    {
        SLOW_NOTICE.call_once(|| tracing::warn!("looking up {host} took {took:.1?}; check the name servers"));
    }
    answer.map(Vec::from_iter).map_err(|error| match says_no_such_name(&error) {
        true => io::Error::new(io::ErrorKind::NotFound, error),
        false => error,
    })
}

/// The standard library keeps only the text of `getaddrinfo`'s error.
fn says_no_such_name(error: &io::Error) -> bool {
    [libc::EAI_NONAME, libc::EAI_NODATA].into_iter().any(|code| {
        // SAFETY: `gai_strerror` returns a static, terminated string for any code.
        let text = unsafe { CStr::from_ptr(libc::gai_strerror(code)) };
        error.to_string().ends_with(&*text.to_string_lossy())
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use tokio::time::{sleep, timeout};

    use super::*;

    /// A name server whose answer and speed a test sets.
    struct NameServer {
        answer: Mutex<(Result<&'static str, io::ErrorKind>, Duration)>,
        lookups: AtomicU32,
    }

    fn resolver(delay: Duration) -> (Resolver, Arc<NameServer>) {
        let server =
            Arc::new(NameServer { answer: Mutex::new((Ok("10.0.0.1:0"), delay)), lookups: 0.into() });
        let asked = server.clone();
        let resolver = Resolver::new(move |_| {
            asked.lookups.fetch_add(1, Relaxed);
            let (answer, delay) = *asked.answer.lock();
            sleep(delay).map(move |()| Ok(vec![answer?.parse().unwrap()])).boxed()
        });
        (resolver, server)
    }

    async fn first(resolver: &Resolver, address: &str) -> io::Result<String> {
        resolver.resolve(address).await.map(|found| found[0].to_string())
    }

    #[tokio::test(start_paused = true)]
    async fn callers_that_give_up_share_one_slow_lookup() {
        let (resolver, server) = resolver(Duration::from_secs(5));
        let attempt = async |address| timeout(Duration::from_secs(2), first(&resolver, address)).await;
        assert!(attempt("a:1").await.is_err() && attempt("a:2").await.is_err());
        assert_eq!(attempt("a:3").await.unwrap().unwrap(), "10.0.0.1:3");
        assert_eq!(first(&resolver, "[::1]:4").await.unwrap(), "[::1]:4");
        assert_eq!(server.lookups.load(Relaxed), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_known_name_does_not_wait_for_a_slow_server_and_still_follows_its_host() {
        let (resolver, server) = resolver(Duration::from_millis(1));
        assert_eq!(first(&resolver, "a:1").await.unwrap(), "10.0.0.1:1");
        server.answer.lock().0 = Ok("10.0.0.2:0");
        assert_eq!(first(&resolver, "a:1").await.unwrap(), "10.0.0.2:1");

        *server.answer.lock() = (Ok("10.0.0.3:0"), Duration::from_secs(5));
        assert_eq!(timeout(2 * PATIENCE, first(&resolver, "a:1")).await.unwrap().unwrap(), "10.0.0.2:1");
        sleep(Duration::from_secs(5)).await;
        assert_eq!(timeout(2 * PATIENCE, first(&resolver, "a:1")).await.unwrap().unwrap(), "10.0.0.3:1");
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_outlasts_its_servers_failure_but_not_its_removal() {
        let (resolver, server) = resolver(Duration::from_millis(1));
        first(&resolver, "a:1").await.unwrap();
        server.answer.lock().0 = Err(io::ErrorKind::TimedOut);
        for _ in 0..2 {
            assert_eq!(first(&resolver, "a:1").await.unwrap(), "10.0.0.1:1");
        }
        server.answer.lock().0 = Err(io::ErrorKind::NotFound);
        assert!(first(&resolver, "a:1").await.unwrap_err().to_string().starts_with("a: "));
        server.answer.lock().0 = Err(io::ErrorKind::TimedOut);
        assert!(first(&resolver, "a:1").await.is_err());
    }

    #[test]
    fn the_c_library_finds_localhost_and_says_that_an_empty_name_does_not_exist() {
        assert!(look_up("localhost").unwrap()[0].ip().is_loopback());
        assert_eq!(look_up("").unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
