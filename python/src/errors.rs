//! Turns errors into the exceptions of `shardwell.errors`.

use pyo3::{IntoPyObjectExt, prelude::*, sync::PyOnceLock};
use shardwell::Error;

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let name = match error {
        Error::Aborted(_) => "AbortedError",
        Error::NotFound(_) | Error::NoVersion(_) => "NotFoundError",
        Error::Incomplete(_) => "IncompleteError",
        Error::InvalidArgument(_) => "InvalidArgumentError",
        Error::Conflict(_) => "ConflictError",
        Error::Leased(_) => "LeasedError",
        Error::LeaseExpired(_) => "LeaseExpiredError",
        Error::NoSpace(_) => "NoSpaceError",
        Error::OverQuota(_) => "OverQuotaError",
        Error::Unavailable(_) => "UnavailableError",
        Error::OutcomeUnknown(_) => "OutcomeUnknownError",
        Error::Incompatible(_) => "IncompatibleError",
        Error::AccessDenied(_) => "AccessDeniedError",
        Error::Closed | Error::Forked => "ClosedError",
        _ => "ShardwellError",
    };
    named(py, name, error.to_string())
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
    let item = |result| match result {
        Ok(value) => convert(value)?.into_py_any(py),
        Err(error) => Ok(exception(py, &error).into_value(py).into_any()),
    };
    results.into_iter().map(item).collect()
}
