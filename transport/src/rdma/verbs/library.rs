//! Loads libibverbs.
//!
//! Types and inline functions come from rdma-sys. Exported functions are looked up at run time, and one direct call
//! would make the library a condition for starting at all.

use std::{
    ffi::{c_int, c_uint, c_void},
    io,
    ptr::NonNull,
    sync::OnceLock,
};

use libloading::Library;
use rdma_sys::*;

macro_rules! library {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// These are in later releases only.
            pub reg_mr_iova2: Option<unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr>,
            pub reg_dmabuf_mr: Option<unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr>,
            pub is_fork_initialized: Option<unsafe extern "C" fn() -> c_uint>,
            _library: Library,
        }

        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = rdma_sys::$name;)*

        fn load() -> Result<Verbs, libloading::Error> {
            // SAFETY: the library's initialisers are harmless, and it is never unloaded. The signatures are checked
            // above, or are those of its manual.
            unsafe {
                let library = Library::new("libibverbs.so.1")?;
                Ok(Verbs {
                    $($name: *library.get(stringify!($name))?,)*
                    reg_mr_iova2: library.get("ibv_reg_mr_iova2").ok().map(|symbol| *symbol),
                    reg_dmabuf_mr: library.get("ibv_reg_dmabuf_mr").ok().map(|symbol| *symbol),
                    is_fork_initialized: library.get("ibv_is_fork_initialized").ok().map(|symbol| *symbol),
                    _library: library,
                })
            }
        }
    };
}

library! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const std::ffi::c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(ibv_wc_status::Type) -> *const std::ffi::c_char;
}

pub(super) fn verbs() -> io::Result<&'static Verbs> {
    static VERBS: OnceLock<Result<Verbs, libloading::Error>> = OnceLock::new();
    let missing =
        |_| io::Error::other("libibverbs.so.1 cannot be loaded; install libibverbs1 and ibverbs-providers");
    VERBS.get_or_init(load).as_ref().map_err(missing)
}

pub(super) fn check(call: &str, code: c_int) -> io::Result<()> {
    let error = match code {
        0 => return Ok(()),
        ..0 => io::Error::last_os_error(),
        code => io::Error::from_raw_os_error(code),
    };
    Err(io::Error::new(error.kind(), format!("{call}: {error}")))
}

/// An object of the library, and how to end it.
pub(super) struct Handle<T> {
    pointer: NonNull<T>,
    end: unsafe extern "C" fn(*mut T) -> c_int,
    process: u32,
}

// SAFETY: the library's objects may be used from any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above; it does its own locking.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// `pointer` must be null or a new object that `end` ends, and what it was made from must outlive the handle.
    pub unsafe fn new(
        call: &str,
        pointer: *mut T,
        end: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        match NonNull::new(pointer) {
            Some(pointer) => Ok(Self { pointer, end, process: std::process::id() }),
            None => Err(check(call, -1).expect_err("-1 is a failure")),
        }
    }

    pub fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> std::fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.pointer.fmt(f)
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // A forked child shares the descriptor, and would end its parent's object.
        if self.process == std::process::id() {
            // SAFETY: the promise made to `new`.
            unsafe { (self.end)(self.get()) };
        }
    }
}
