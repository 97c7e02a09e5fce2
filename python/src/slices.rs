//! Keeps a very large batch within its deadline. Converting an item takes microseconds, so the batch is converted and run
//! slice by slice, and what is left when the time is up fails unconverted.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use pyo3::{conversion::FromPyObjectOwned, prelude::*};
use shardwell::{Error, PutOptions};
use shardwell_store::limits::MAX_BATCH;

use crate::errors::exception;

const SLICE_ITEMS: usize = 1 << 15;

/// A batch's items, as Python gave them.
pub type Raw<'py> = Vec<Bound<'py, PyAny>>;

pub struct Slice {
    positions: Range<usize>,
    total: usize,
    /// What is left of the batch's time, unless this is all of the batch.
    pub timeout: Option<Duration>,
}

impl Slice {
    /// Of a list that has something for each item, this slice's part. Any other list is left for the client to judge.
    pub fn part<'a, T>(&self, all: &'a [T]) -> &'a [T] {
        if all.len() == self.total { &all[self.positions.clone()] } else { all }
    }

    pub fn options(&self, all: &mut PutOptions) -> PutOptions {
        // There may be a group for each of a million items.
        let groups = std::mem::take(&mut all.groups);
        let mut options = all.clone();
        (options.groups, all.groups) = (self.part(&groups).to_vec(), groups);
        options
    }
}

pub fn in_slices<'py, I: FromPyObjectOwned<'py>>(
    py: Python<'py>,
    items: &Raw<'py>,
    timeout: Duration,
    mut run: impl FnMut(Vec<I>, Slice) -> PyResult<Vec<Py<PyAny>>>,
) -> PyResult<Vec<Py<PyAny>>> {
    let (total, began, mut results) = (items.len(), Instant::now(), Vec::with_capacity(items.len()));
    let failure = loop {
        let (done, left) = (results.len(), timeout.saturating_sub(began.elapsed()));
        if total > MAX_BATCH {
            break Error::InvalidArgument(format!("a batch has {total} items; the limit is {MAX_BATCH}"));
        }
        if done > 0 && left.is_zero() {
            break Error::Unavailable(format!(
                "the timeout passed after {done} of the batch's {total} items"
            ));
        }
        let positions = done..total.min(done + SLICE_ITEMS);
        let converted = items[positions.clone()].iter().map(|item| item.extract().map_err(Into::into));
        let (is_last, timeout) = (positions.end == total, (total > SLICE_ITEMS).then_some(left));
        results.extend(run(converted.collect::<PyResult<_>>()?, Slice { positions, total, timeout })?);
        if is_last {
            return Ok(results);
        }
        py.check_signals()?;
    };
    let failure = exception(py, &failure).into_value(py).into_any();
    results.resize_with(total, || failure.clone_ref(py));
    Ok(results)
}
