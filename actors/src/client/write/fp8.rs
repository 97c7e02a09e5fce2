//! Fills rooms with the FP8 form of rows, a scratch at a time. However large a write is, it so takes little of a GPU's
//! memory, and is still allocated and committed as one batch.

use shardwell_transport::{Alias, FP8_SCRATCH_BYTES, Plan, ReadOnly, Rows};

use crate::{
    Result,
    batch::cut,
    client::Call,
    cluster::Patience,
    data::{Fault, PendingWrite, Room},
};

type Item<'a> = (Room<'a>, &'a Rows<'a, ReadOnly>);

/// Returns each item's fault, if any.
pub(super) async fn copy_as_fp8(
    call: Call<'_>,
    items: Vec<Item<'_>>,
    patience: Patience,
) -> Vec<Option<Fault>> {
    let mut faults = Vec::with_capacity(items.len());
    for wave in cut(items, FP8_SCRATCH_BYTES, usize::MAX, |(_, rows)| rows.fp8_len()) {
        let copied = copy_wave(call, &wave, patience).await;
        faults.extend(copied.unwrap_or_else(|error| vec![Some(Fault::Fatal(error)); wave.len()]));
    }
    faults
}

async fn copy_wave(call: Call<'_>, wave: &[Item<'_>], patience: Patience) -> Result<Vec<Option<Fault>>> {
    let engine = call.mover.engine();
    let (mut scratch, placed) = engine.scratch_for(wave.iter().map(|(_, rows)| *rows))?;
    engine.quantize_rows(&mut scratch, &placed, call.deadline)?;
    let (source, mut plans) = (scratch.source(), Vec::with_capacity(wave.len()));
    for (start, rows) in placed {
        let mut plan = Plan::default();
        plan.push_pieces(&[source.part(start, rows.fp8_len())?], 0..u64::MAX)?;
        plans.push(plan);
    }
    let copies: Vec<_> = wave.iter().map(|(room, _)| *room).zip(&plans).collect();
    Ok(PendingWrite::copy(&call, &copies, patience, call.deadline).await)
}
