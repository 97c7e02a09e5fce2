//! Settings that follow their files, so that tokens and certificates change with no restart.

use std::{
    fmt,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use tokio::sync::watch;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// A change counts once two looks agree on it, since a file may be half written.
const LOOK_EVERY: Duration = Duration::from_millis(500);

pub struct Followed<T>(watch::Receiver<Arc<T>>);

impl<T> Clone for Followed<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Followed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Followed(..)")
    }
}

impl<T: Send + Sync + 'static> Followed<T> {
    pub fn fixed(value: T) -> Self {
        Self(watch::channel(Arc::new(value)).1)
    }

    /// Runs `load` now, and again whenever the files have changed. If it fails then, the last value stays.
    pub fn files(
        paths: Vec<PathBuf>,
        load: impl Fn(&[PathBuf]) -> io::Result<T> + Send + 'static,
    ) -> io::Result<Self> {
        // A pipe can be read only once.
        if !paths.iter().all(|path| path.is_file()) {
            return load(&paths).map(Self::fixed);
        }
        let digest = |path: &PathBuf| read_setting(path).ok().map(|bytes| blake3::hash(&bytes));
        let mut loaded = Vec::from_iter(paths.iter().map(digest));
        let (sender, receiver) = watch::channel(Arc::new(load(&paths)?));
        // A thread of its own keeps a slow file system away from every call.
        let follow = move || {
            let mut seen = loaded.clone();
            while !sender.is_closed() {
                thread::sleep(LOOK_EVERY);
                let before = std::mem::replace(&mut seen, paths.iter().map(digest).collect());
                if seen == before && seen != loaded {
                    loaded = before;
                    match load(&paths) {
                        Ok(value) => {
                            sender.send_replace(Arc::new(value));
                            tracing::info!(files = ?paths, "loaded changed credentials");
                        }
                        Err(error) => tracing::warn!("keeping the credentials from before: {error}"),
                    }
                }
            }
        };
        thread::Builder::new().name("shardwell-reload".into()).spawn(follow)?;
        Ok(Self(receiver))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    /// A clone that notices the changes from now on.
    pub(super) fn watch(&self) -> Self {
        let mut receiver = self.0.clone();
        receiver.mark_unchanged();
        Self(receiver)
    }

    pub(super) fn has_changed(&self) -> bool {
        self.0.has_changed().unwrap_or(false)
    }

    /// Never returns for a value that is fixed or absent.
    pub(super) async fn changed(followed: &mut Option<Self>) {
        let Some(Self(receiver)) = followed else { return std::future::pending().await };
        if receiver.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// A small file, without its byte order mark.
pub fn read_setting(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path);
    match file.and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(len) if len as u64 > MAX_FILE_BYTES => Err(in_file(path, "it is larger than 4 MiB")),
        Ok(_) => Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into()),
        Err(error) => Err(in_file(path, error)),
    }
}

pub fn in_file(path: &Path, cause: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("{path:?}: {cause}"))
}
