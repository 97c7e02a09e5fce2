//! Exposes a rank's tensors, so that readers take them from its own memory.

use std::{any::Any, sync::Arc};

use shardwell_tensor::StridedCopy;
use shardwell_transport::{Plan, Task};

use super::items::{Body, Item, Label, describe};
use crate::{
    Put, Result,
    client::{
        lifetime::ClientCore,
        weights::{
            CHUNK_BYTES,
            encoding::{Encoding, chunk},
        },
        write::Form,
    },
    direct::{Reach, Region},
};

/// Bytes that are digested within one timeout.
const WAVE_BYTES: u64 = 16 << 30;

/// Takes the tensors out of `puts` that can be stored as they lie. The others stay, and are copied.
pub(super) async fn expose(
    client: &ClientCore,
    puts: &mut Vec<Put<'static>>,
    owner: Arc<dyn Any + Send + Sync>,
) -> Result<(Vec<Item<'static>>, Vec<Region>)> {
    let (mut labels, mut tasks) = (Vec::<Option<Label>>::new(), Vec::new());
    for put in &*puts {
        let (label, view, form) = describe(put)?;
        let is_whole =
            view.layout.plan_whole(0, view.first) == StridedCopy::contiguous(0, 0, view.memory.len());
        let stays = is_whole && form == Form::Plain && view.bytes() > 0;
        labels.push(stays.then_some(label));
        for number in (0..view.bytes().div_ceil(CHUNK_BYTES)).filter(|_| stays) {
            let (range, mut plan) = (chunk(number, view.bytes()), Plan::default());
            plan.push(view.memory, StridedCopy::contiguous(0, range.start, range.end - range.start))?;
            tasks.push(Task::digest(plan));
        }
    }
    let mut digests = Vec::with_capacity(tasks.len());
    for wave in super::super::waves(&tasks, WAVE_BYTES, Task::bytes) {
        let call = client.begin(0)?;
        digests.extend(call.mover.engine().compute(wave, call.deadline)?);
    }
    drop(tasks);

    let (endpoint, host) = (client.weights().loans.endpoint().await?, client.connection.env.host());
    let (mut items, mut regions, mut digests) = (Vec::new(), Vec::new(), digests.into_iter());
    let mut stays = labels.iter().map(Option::is_some);
    let exposed = Vec::from_iter(puts.extract_if(.., |_| stays.next() == Some(true)));
    for (memory, label) in exposed.into_iter().filter_map(Put::into_memory).zip(labels.into_iter().flatten())
    {
        let digests = digests.by_ref().take(memory.len().div_ceil(CHUNK_BYTES) as usize).collect();
        let region = endpoint.expose_source(memory, Reach::Read, owner.clone())?;
        let encoding =
            Encoding::InPlace { descriptor: region.descriptor().to_bytes(), host: host.into(), digests };
        items.push(Item { label, body: Body::InPlace(encoding) });
        regions.push(region);
    }
    Ok((items, regions))
}
