//! Lookups by key and by prefix.

use bytes::Bytes;
use futures::future::join_all;

use super::refusal::{Answer, HISTORICAL_THROTTLED, refusal, split};
use super::writes::check_key_version;
use super::{Call, bucket_id};
use crate::model::{BucketId, ErrorCode, Result};
use crate::proto::fluss::{self, Found};
use crate::record::check_prefix_belongs;
use crate::runtime::Permit;
use crate::service::Address;

fn reply(
    partition_id: Option<i64>,
    bucket: i32,
    original_partition: Option<String>,
    found: Answer<Vec<Found>>,
) -> fluss::BucketFound {
    let (code, message, keys) = split(found);
    fluss::BucketFound { partition_id, bucket, code, message, keys: keys.unwrap_or_default(), original_partition }
}

/// A client goes on using the id of a partition that has retired.
fn check_not_left_to_lake(call: &Call, bucket: BucketId) -> Result<()> {
    let Some(routes) = call.service.router.routes.table(bucket.table).filter(|routes| !routes.has_bucket(bucket))
    else {
        return Ok(());
    };
    match routes.expiry.retired.iter().find(|(_, id)| **id == bucket.partition) {
        Some((name, _)) if routes.historical_id().is_none() => {
            routes.table.check_not_left_to_lake(&routes.expiry, name)
        }
        _ => Ok(()),
    }
}

/// Each permit is held until all the buckets have answered.
pub async fn lookup(call: Call, mut request: fluss::Lookup) -> Answer<fluss::LookupReply> {
    let (buckets, call, request) = (std::mem::take(&mut request.buckets), &call, &request);
    let lookups =
        buckets.into_iter().map(|fluss::BucketKeys { partition_id, bucket, keys, original_partition }| async move {
            let address = Address {
                bucket: bucket_id(request.table_id, partition_id, bucket),
                original_name: original_partition.clone(),
            };
            let (values, permit) =
                match call.settle("Lookup", address.bucket, look_up(call, request, address, keys).await).await {
                    Ok((values, permit)) => (Ok(values), Some(permit)),
                    Err(failure) => (Err(failure), None),
                };
            let found = |value: Bytes| Found { values: if value.is_empty() { Vec::new() } else { vec![value] } };
            (
                reply(
                    partition_id,
                    bucket,
                    original_partition,
                    values.map(|values| values.into_iter().map(found).collect()),
                ),
                permit,
            )
        });
    Ok(fluss::LookupReply { buckets: join_all(lookups).await.into_iter().map(|(reply, _permit)| reply).collect() })
}

async fn look_up(
    call: &Call,
    request: &fluss::Lookup,
    address: Address,
    keys: Vec<Bytes>,
) -> Answer<(Vec<Bytes>, Permit)> {
    call.permit_reading(request.table_id)?;
    check_key_version(call, &*call.table(request.table_id)?)?;
    check_not_left_to_lake(call, address.bucket)?;
    let (service, for_service) = (&call.service, call.for_service("Lookup"));
    if request.insert_missing == Some(true) {
        let manner = (request.acks.unwrap_or(-1), request.timeout_ms.unwrap_or(0).into());
        return Ok(Box::pin(service.lookup_or_insert(&call.caller, &address, keys, manner)).await?);
    }
    service.lookup(for_service, &address, keys).await.map_err(|error| match error.code {
        ErrorCode::HistoricalPartitionThrottled if address.original_name.is_some() => {
            refusal(HISTORICAL_THROTTLED, error)
        }
        _ => error.into(),
    })
}

pub async fn prefix_lookup(call: Call, request: fluss::PrefixLookup) -> Answer<fluss::LookupReply> {
    let (mut buckets, mut gathering, reach) =
        (Vec::new(), call.service.gathering(0).await?, call.for_service("PrefixLookup").reach);
    for fluss::BucketPrefixes { partition_id, bucket, prefixes } in request.buckets {
        let id = bucket_id(request.table_id, partition_id, bucket);
        let look_up = async {
            let table = call.table(request.table_id)?;
            call.permit_reading(request.table_id)?;
            check_key_version(&call, &table)?;
            table.prefix_columns()?;
            check_not_left_to_lake(&call, id)?;
            let routes = call.service.router.routes.table(id.table).filter(|routes| routes.has_bucket(id));
            let mut lists = Vec::new();
            for prefix in prefixes {
                routes.iter().try_for_each(|routes| check_prefix_belongs(&routes.table, id, &prefix))?;
                lists.push(Found {
                    values: call.service.gather_rows(reach, (id, prefix), usize::MAX, &mut gathering).await?,
                });
            }
            Ok(lists)
        };
        buckets.push(reply(partition_id, bucket, None, call.settle("PrefixLookup", id, look_up.await).await));
    }
    Ok(fluss::LookupReply { buckets })
}
