//! Sockets in a directory, which reach every container of the machine that mounts it.

use std::{
    fs::{self, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            fs::{FileTypeExt, PermissionsExt},
            net::UnixDatagram,
        },
    },
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixStream};

use crate::fork::Uninherited;

const VARIABLE: &str = "SHARDWELL_SOCKET_DIR";
const DEFAULT: &str = "/run/shardwell";

/// It is looked up at each use, so it may appear after this process has started.
#[derive(Debug)]
pub(super) struct SocketDirectory {
    /// `None` if it is switched off.
    path: Option<PathBuf>,
    is_default: bool,
}

/// A listening socket, whose file is removed with it.
pub(super) struct SocketFile {
    pub listener: Uninherited<UnixListener>,
    directory: Opened,
    name: String,
    process: u32,
}

/// A socket's address has room for 107 bytes, so files are named through their directory's descriptor.
struct Opened(OwnedFd);

impl Opened {
    fn new(path: &Path) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    fn file(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd())
    }
}

impl SocketDirectory {
    pub fn from_environment() -> Self {
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        let path = value.to_str().map_or(Path::new(&value), |text| Path::new(text.trim()));
        let is_default = path.as_os_str().is_empty();
        let path = if is_default { Path::new(DEFAULT) } else { path };
        let is_off = path.as_os_str().eq_ignore_ascii_case("off");
        Self { path: (!is_off).then(|| std::path::absolute(path).unwrap_or(path.into())), is_default }
    }

    /// A node that gets no socket here still serves other containers over the network, so a failure is only logged.
    pub fn listen(&self, name: &str, any_user: bool) -> Option<SocketFile> {
        let directory = self.path.as_ref()?;
        let error = match SocketFile::bind(directory, name, any_user) {
            Ok(socket) => return Some(socket),
            Err(error) => error,
        };
        let problem = "other containers cannot map this node's memory: it cannot make its socket";
        match (error.kind(), self.is_default) {
            (ErrorKind::NotFound, true) => {}
            // A client that lends memory often has the directory only to find other nodes.
            (ErrorKind::ReadOnlyFilesystem, _) | (ErrorKind::PermissionDenied, true) => {
                tracing::info!(?directory, %error, "{problem}");
            }
            _ => tracing::warn!(?directory, %error, "{problem}"),
        }
        None
    }

    /// Fails unless the socket's file is there.
    pub fn find(&self, name: &str) -> io::Result<()> {
        self.open_with(name).map(drop)
    }

    pub async fn connect(&self, name: &str) -> io::Result<UnixStream> {
        let directory = self.open_with(name)?;
        UnixStream::connect(directory.file(name)).await.map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => {
                io::Error::new(error.kind(), format!("this user may not connect to its socket: {error}"))
            }
            _ => error,
        })
    }

    fn open_with(&self, name: &str) -> io::Result<Opened> {
        let missing = |cause: String| io::Error::new(ErrorKind::NotFound, cause);
        let path = self.path.as_ref().ok_or_else(|| missing(format!("{VARIABLE} is off")))?;
        // The name comes from the cluster, and must not lead out of the directory.
        if !is_socket_name(name) {
            return Err(missing(format!("{name:?} is not the name of a node's socket")));
        }
        let directory =
            Opened::new(path).map_err(|error| missing(format!("cannot open {path:?}: {error}")))?;
        match fs::symlink_metadata(directory.file(name)) {
            Ok(file) if file.file_type().is_socket() => Ok(directory),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(missing(format!("cannot search {path:?}: {error}")))
            }
            _ => Err(missing(format!("its socket is not in {path:?}"))),
        }
    }
}

impl SocketFile {
    fn bind(path: &Path, name: &str, any_user: bool) -> io::Result<Self> {
        let directory = Opened::new(path)?;
        remove_stale_sockets(&directory);
        // The file appears a moment before its socket is bound, when another node would take it for stale.
        let draft = format!(".{name}");
        let listener = Uninherited::new(UnixListener::bind(directory.file(&draft))?);
        let mut socket = Self { listener, directory, name: draft, process: std::process::id() };
        let draft = socket.directory.file(&socket.name);
        fs::set_permissions(&draft, Permissions::from_mode(if any_user { 0o666 } else { 0o600 }))?;
        fs::rename(&draft, socket.directory.file(name))?;
        socket.name = name.into();
        Ok(socket)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            fs::remove_file(self.directory.file(&self.name)).ok();
        }
    }
}

/// Removes what killed nodes have left. Each socket has a random name, so a stale one is in nobody's way.
fn remove_stale_sockets(directory: &Opened) {
    // A live stream socket answers a datagram socket with EPROTOTYPE, and its node notices nothing.
    let is_stale = |file: &Path| {
        let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(file));
        probe.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    for entry in fs::read_dir(directory.file("")).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_socket_name)
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
            && is_stale(&entry.path())
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}

fn is_socket_name(name: &str) -> bool {
    let number = name.strip_prefix("shardwell-");
    number.is_some_and(|number| number.len() == 16 && number.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
