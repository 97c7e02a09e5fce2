//! Events and routing queries.

use pyo3::prelude::*;
use shardwell::{Error, Event, EventOptions, Location};

use crate::{
    arguments::{PyKey, bounded, duration, key_text},
    classes::add_class,
    client::Client,
    kv::{KvCache, with_prompt},
    reports,
};

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_class::<Events>(module)?;
    module.add_function(wrap_pyfunction!(route, module)?)?;
    module.add_function(wrap_pyfunction!(route_prompt, module)?)?;
    module.add_function(wrap_pyfunction!(route_kv, module)?)
}

/// `(node, host, tier)`
type LocationReport = (String, String, &'static str);
/// `(number, kind, namespace, key, version, size, locations, previous)`
type EventReport<'py> = (
    Option<u64>,
    &'static str,
    String,
    Bound<'py, PyAny>,
    u64,
    u64,
    Vec<LocationReport>,
    Vec<LocationReport>,
);

#[pyclass(frozen, module = "shardwell._native")]
struct Events {
    client: Py<Client>,
    events: Box<tokio::sync::Mutex<shardwell::Events>>,
}

#[pymethods]
impl Events {
    #[new]
    fn new(
        py: Python<'_>,
        client: Py<Client>,
        after: Option<i128>,
        prefix: PyKey,
        list: bool,
        all_namespaces: bool,
    ) -> PyResult<Self> {
        let mut options = EventOptions::default();
        options.after = after.map(|after| bounded(py, "after", after)).transpose()?;
        (options.prefix, options.list, options.all_namespaces) = (prefix.0, list, all_namespaces);
        let events = client.get().run(py, async |client| client.events(options))?;
        Ok(Self { client, events: Box::new(events.into()) })
    }

    /// With the position after them.
    fn poll<'py>(&self, py: Python<'py>, wait: f64) -> PyResult<(Vec<EventReport<'py>>, Option<u64>)> {
        let wait = duration(py, "wait", wait)?;
        let (events, position) = self.client.get().run(py, async |client| {
            let busy = |_| Error::InvalidArgument("another thread is reading these events".into());
            let mut events = self.events.try_lock().map_err(busy)?;
            Ok((client.poll_events(&mut events, wait).await?, events.position()))
        })?;
        let places = |locations: Vec<Location>| {
            locations
                .iter()
                .map(|place| (place.node.to_string(), place.host.to_string(), place.tier))
                .collect()
        };
        let report = |Event { number, kind, namespace, key, version, size, locations, previous, .. }| {
            Ok((
                number,
                kind.name(),
                namespace,
                key_text(py, &key)?,
                version,
                size,
                places(locations),
                places(previous),
            ))
        };
        Ok((events.into_iter().map(report).collect::<PyResult<_>>()?, position))
    }
}

/// As JSON, like the next two.
#[pyfunction]
fn route(py: Python<'_>, client: &Client, keys: Vec<PyKey>) -> PyResult<String> {
    Ok(reports::json(&client.run(py, async |client| client.route(keys).await)?))
}

#[pyfunction]
fn route_prompt(py: Python<'_>, client: &Client, model: &str, prompt: (&[u8], &[u8])) -> PyResult<String> {
    let route =
        with_prompt(prompt, |prompt| client.run(py, async |client| client.route_prompt(model, prompt).await));
    Ok(reports::json(&route?))
}

#[pyfunction]
fn route_kv(py: Python<'_>, client: &Client, cache: &KvCache, prompt: (&[u8], &[u8])) -> PyResult<String> {
    let cache = cache.shared.cache();
    let route =
        with_prompt(prompt, |prompt| client.run(py, async |client| client.route_kv(cache, prompt).await));
    Ok(reports::json(&route?))
}
