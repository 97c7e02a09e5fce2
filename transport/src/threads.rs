use std::{
    any::Any,
    num::NonZero,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, OnceLock},
};

use parking_lot::{Mutex, RwLock};
use rayon_core::ThreadPool;

/// Threads that one large copy may use. More would only queue for the memory bus.
pub(crate) fn copy_threads() -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    *THREADS.get_or_init(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(16))
}

type Work<'a> = &'a (dyn Fn() + Sync);

struct Shared {
    work: RwLock<Option<Work<'static>>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// Runs `work` here, and on those of `helpers` threads of the pool that get to it meanwhile.
///
/// A rayon scope will not do. While a thread of another pool waits in one, it runs that pool's jobs, and so would start a call
/// inside its own call's runtime.
pub(crate) fn run_with_helpers(pool: &ThreadPool, helpers: usize, work: Work<'_>) {
    // SAFETY: helpers use the reference only under the read lock, and it is taken away below, also after a panic.
    let lent = unsafe { std::mem::transmute::<Work<'_>, Work<'static>>(work) };
    let shared = Arc::new(Shared { work: RwLock::new(Some(lent)), panic: Mutex::default() });
    let help = |shared: Arc<Shared>| {
        let work = shared.work.read();
        if let Some(Err(panic)) = work.map(|work| catch_unwind(AssertUnwindSafe(work))) {
            *shared.panic.lock() = Some(panic);
        }
    };
    let own = catch_unwind(AssertUnwindSafe(|| {
        std::iter::repeat_n(&shared, helpers).cloned().for_each(|shared| pool.spawn(move || help(shared)));
        work();
    }));
    *shared.work.write() = None;
    if let Some(panic) = own.err().or_else(|| shared.panic.lock().take()) {
        resume_unwind(panic);
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::{
            Barrier,
            atomic::{AtomicBool, Ordering::SeqCst},
            mpsc,
        },
        thread,
        time::Duration,
    };

    use rayon_core::ThreadPoolBuilder;

    use super::*;

    fn one_thread() -> ThreadPool {
        ThreadPoolBuilder::new().num_threads(1).build().unwrap()
    }

    #[test]
    fn a_caller_waits_for_its_helpers_and_takes_no_job_of_its_own_pool_meanwhile() {
        let (helpers, callers, (next_job, has_run)) = (one_thread(), one_thread(), mpsc::channel());
        let (has_run, both, has_helped) = (Mutex::new(has_run), Barrier::new(2), AtomicBool::new(false));
        callers.install(|| {
            callers.spawn(move || _ = next_job.send(()));
            let caller = thread::current().id();
            run_with_helpers(&helpers, 1, &|| {
                both.wait();
                if thread::current().id() != caller {
                    assert!(has_run.lock().recv_timeout(Duration::from_millis(100)).is_err());
                    has_helped.store(true, SeqCst);
                }
            });
            assert!(has_helped.load(SeqCst));
        });
    }

    #[test]
    #[should_panic = "the helper's"]
    fn a_helpers_panic_reaches_the_caller() {
        let (both, caller) = (Barrier::new(2), thread::current().id());
        run_with_helpers(&one_thread(), 1, &|| {
            both.wait();
            assert!(thread::current().id() == caller, "the helper's");
        });
    }
}
