//! Keeps newer dtypes off connections of version 1, whose other end could not decode the message.

use shardwell_store::Object;

use crate::protocol::{Answer, MasterError, MasterRequest, MasterResponse, requests, responses};

pub(super) fn has_newer(request: &MasterRequest) -> bool {
    let MasterRequest::Client(requests::Client::Put { puts, .. }) = request else { return false };
    puts.iter().any(|put| put.object.first_version() > 1)
}

/// Turns an answer that describes such a tensor into a refusal. Under another dtype its bytes would be misread.
pub(super) fn refuse_newer(response: MasterResponse) -> MasterResponse {
    use responses::Client::{Lookup, Shards};
    match response {
        MasterResponse::Client(Lookup(Ok(located))) => {
            let checked = check(located.found.iter().flatten().flat_map(|found| &found.parts));
            MasterResponse::Client(Lookup(checked.map(|()| located)))
        }
        MasterResponse::Client(Shards(Ok(page))) => {
            let checked = check(page.shards.iter().map(|(_, object)| object));
            MasterResponse::Client(Shards(checked.map(|()| page)))
        }
        other => other,
    }
}

fn check<'a>(objects: impl Iterator<Item = &'a Object>) -> Answer<()> {
    let mut dtypes = objects.filter_map(|object| Some(object.tensor.as_ref()?.dtype));
    dtypes.find(|dtype| dtype.first_version() > 1).map_or(Ok(()), |dtype| {
        Err(MasterError::Invalid(format!(
            "a tensor has dtype {dtype}, which this client's release lacks; upgrade it"
        )))
    })
}

#[cfg(test)]
mod tests {
    use shardwell_store::{
        Found, SessionId,
        catalog::{Command, Mode, Put, RequestId},
    };
    use shardwell_tensor::{DType, TensorMeta};

    use super::*;
    use crate::protocol::{ShardPage, v1};

    #[test]
    fn only_the_released_dtypes_reach_version_1() {
        for (number, dtype) in DType::ALL.iter().enumerate() {
            let is_released = number < 17;
            let tensor = Some(TensorMeta::describe(*dtype, &[0], &[], None, None).unwrap().into());
            let object = Object { size: 0, policy: Default::default(), tensor, extents: Default::default() };
            let puts = vec![Put { key: "k".into(), object: object.clone(), mode: Mode::Create }];
            let request = RequestId { session: SessionId(1), slot: 0, sequence: 0 };
            assert_eq!(
                Command::Put { request, puts: puts.clone(), max_keys: 1 }.first_version() == 1,
                is_released
            );
            let put =
                MasterRequest::Client(requests::Client::Put { request, puts: puts.into_iter().collect() });
            assert_eq!(v1::Request::freeze(put).is_some(), is_released);

            let found = Found { version: 1, parts: [object.clone()].into() };
            let page = ShardPage { shards: vec![("k".into(), object)], after: None };
            for answer in [
                responses::Client::Lookup(Ok(crate::protocol::Located {
                    found: vec![None, Some(found)],
                    receipt: None,
                })),
                responses::Client::Shards(Ok(page)),
            ] {
                let frozen = format!("{:?}", v1::Response::freeze(MasterResponse::Client(answer)).unwrap());
                assert_eq!(
                    frozen.contains(&format!("Invalid(\"a tensor has dtype {dtype},")),
                    !is_released,
                    "{frozen}"
                );
            }
        }
    }
}
