//! A partition keeps the bucket count that its table had when it was made.

use super::{BucketId, MergeEngine, PartitionId, Result, Table, TableOptions, bail, limits};

impl Table {
    pub fn bucket_count(&self, partition: PartitionId) -> u32 {
        let earlier = self.history.earlier_buckets.range(partition..).next();
        earlier.map_or(self.descriptor.bucket_count, |(_, count)| *count)
    }

    pub fn buckets_of(&self, partition: PartitionId) -> impl Iterator<Item = BucketId> + use<> {
        let table = self.id;
        (0..self.bucket_count(partition)).map(move |bucket| BucketId { table, partition, bucket })
    }

    pub fn has_been_resized(&self) -> bool {
        !self.history.earlier_buckets.is_empty()
    }

    /// That any partition has had.
    pub fn most_buckets(&self) -> u32 {
        self.history.earlier_buckets.values().fold(self.descriptor.bucket_count, |most, count| most.max(*count))
    }

    /// Partitions with higher ids than `last` get this many buckets.
    pub fn resized(mut self, count: u32, last: PartitionId) -> Result<Self> {
        let path = &self.path;
        if !self.is_partitioned() {
            bail!(InvalidAlter, "only new partitions get a new bucket count, and table {path} is not partitioned");
        }
        // As in Fluss, whose Flink sink finds the writes to undo by one count.
        if matches!(self.options.merge_engine, MergeEngine::Aggregation { .. }) {
            bail!(InvalidAlter, "the bucket count of an aggregation table cannot be altered");
        }
        if !(1..=limits::BUCKETS_PER_PARTITION).contains(&count) {
            bail!(InvalidAlter, "the bucket count must be 1 to {}", limits::BUCKETS_PER_PARTITION);
        }
        self.history.earlier_buckets.insert(last, std::mem::replace(&mut self.descriptor.bucket_count, count));
        self.check_historical_fits().map(|()| self)
    }

    /// Each bucket of the historical partition stands in for the same bucket of all others.
    pub(super) fn check_historical_fits(&self) -> Result<()> {
        if self.options.historical && self.has_been_resized() {
            bail!(InvalidAlter, "a table cannot have both {} and an altered bucket count", TableOptions::HISTORICAL);
        }
        Ok(())
    }

    /// For a partition that was made under a count that this definition never heard of.
    pub fn note_bucket_count(&mut self, partition: PartitionId, count: u32) {
        let of_previous = self.bucket_count(partition - 1);
        self.history.earlier_buckets.extend([(partition - 1, of_previous), (partition, count)]);
    }

    pub fn take_bucket_counts_of(&mut self, other: &Self) {
        self.descriptor.bucket_count = other.descriptor.bucket_count;
        self.history.earlier_buckets.clone_from(&other.history.earlier_buckets);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_keeps_the_count_of_its_time() {
        let mut descriptor = Table::example("day STRING, id INT", &[], &[]).unwrap().descriptor;
        (descriptor.partition_key, descriptor.bucket_count) = (vec!["day".into()], 2);
        let table = Table::new(1, "t".parse().unwrap(), 1, descriptor).unwrap();
        let mut table = table.resized(5, 10).unwrap().resized(3, 20).unwrap();
        assert_eq!([2, 9, 11, 19, 21].map(|partition| table.bucket_count(partition)), [2, 2, 5, 5, 3]);
        table.note_bucket_count(15, 7);
        table.note_bucket_count(30, 1);
        assert_eq!([14, 15, 16, 29, 30, 31].map(|partition| table.bucket_count(partition)), [5, 7, 5, 3, 1, 3]);
    }
}
