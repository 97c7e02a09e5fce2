//! Turns errors into the exceptions of `shardwell.errors`.

use std::collections::BTreeMap;

use pyo3::{IntoPyObjectExt, prelude::*, sync::PyOnceLock};
use shardwell::Error;

/// Failures of one batch that get an exception each. Making one takes microseconds, which no deadline covers.
const MAX_EXCEPTIONS: usize = 4096;

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    named(py, class_name(error), error.to_string())
}

fn class_name(error: &Error) -> &'static str {
    match error {
        Error::Aborted(_) => "AbortedError",
        Error::NotFound(_) | Error::NoVersion(_) => "NotFoundError",
        Error::Incomplete(_) => "IncompleteError",
        Error::InvalidArgument(_) => "InvalidArgumentError",
        Error::Conflict(_) => "ConflictError",
        Error::Leased(_) => "LeasedError",
        Error::LeaseExpired(_) => "LeaseExpiredError",
        Error::Stale(_) => "StaleError",
        Error::NoSpace(_) => "NoSpaceError",
        Error::OverQuota(_) => "OverQuotaError",
        Error::Unavailable(_) => "UnavailableError",
        Error::OutcomeUnknown(_) => "OutcomeUnknownError",
        Error::Incompatible(_) => "IncompatibleError",
        Error::AccessDenied(_) => "AccessDeniedError",
        Error::Closed | Error::Forked => "ClosedError",
        _ => "ShardwellError",
    }
}

pub fn named(py: Python<'_>, name: &str, message: String) -> PyErr {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module = MODULE.get_or_try_init(py, || py.import("shardwell.errors").map(Bound::unbind));
    let built = module.and_then(|module| module.bind(py).getattr(name)?.call1((message,)));
    built.map_or_else(|failure| failure, PyErr::from_value)
}

pub fn invalid(py: Python<'_>, cause: impl ToString) -> PyErr {
    exception(py, &Error::InvalidArgument(cause.to_string()))
}

/// A batch's results, with an exception object in the place of each failure.
pub fn per_item<'py, T, U: IntoPyObject<'py>>(
    py: Python<'py>,
    results: Vec<Result<T, Error>>,
    convert: impl Fn(T) -> PyResult<U>,
) -> PyResult<Vec<Py<PyAny>>> {
    let (mut failures, mut shared) = (0, BTreeMap::<_, Py<PyAny>>::new());
    let item = |result| match result {
        Ok(value) => convert(value)?.into_py_any(py),
        Err(error) if failures < MAX_EXCEPTIONS => {
            failures += 1;
            Ok(exception(py, &error).into_value(py).into_any())
        }
        Err(error) => {
            let for_many = |name: &&str| {
                named(py, name, format!("one of many failures in this batch, such as: {error}"))
                    .into_value(py)
                    .into_any()
            };
            Ok(shared.entry(class_name(&error)).or_insert_with_key(for_many).clone_ref(py))
        }
    };
    results.into_iter().map(item).collect()
}
