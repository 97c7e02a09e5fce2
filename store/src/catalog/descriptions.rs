//! Lets objects share their tensor's description. A cache's chunks have only a few, each larger than the rest of an entry.

use std::{collections::VecDeque, sync::Arc};

use shardwell_tensor::TensorMeta;

use crate::Object;

const REMEMBERED: usize = 32;

/// The latest ones, the newest first.
#[derive(Debug, Default)]
pub(super) struct Descriptions(VecDeque<Arc<TensorMeta>>);

impl Descriptions {
    pub fn share(&mut self, object: &mut Object) {
        let Some(tensor) = &mut object.tensor else { return };
        match self.0.iter().find(|known| *known == tensor) {
            Some(known) => *tensor = known.clone(),
            None => {
                self.0.truncate(REMEMBERED - 1);
                self.0.push_front(tensor.clone());
            }
        }
    }
}
