import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.OptionalLong;
import java.util.TreeSet;
import org.apache.fluss.client.admin.KvSnapshotLease;
import org.apache.fluss.metadata.TableBucket;

/** What a stream job starts or recovers from: snapshots, their leases, and producer offsets. */
record Recovery(Catalogue catalogue) {
    private static final long LEASE_MILLIS = 3_600_000;

    List<Object> latestSnapshots(Request request) throws Exception {
        var found = request.has("partition")
                ? catalogue.admin().getLatestKvSnapshots(Catalogue.path(request), request.text("partition"))
                : catalogue.admin().getLatestKvSnapshots(Catalogue.path(request));
        var snapshots = found.get();
        List<Object> latest = new ArrayList<>();
        for (int bucket : new TreeSet<>(snapshots.getBucketIds())) {
            latest.add(JsonLines.object(
                    "bucket", bucket,
                    "snapshot", orNull(snapshots.getSnapshotId(bucket)),
                    "offset", orNull(snapshots.getLogOffset(bucket))));
        }
        return latest;
    }

    Object snapshotMetadata(Request request) throws Exception {
        TableBucket bucket = bucket(request, request);
        var metadata = catalogue.admin().getKvSnapshotMetadata(bucket, request.number("snapshot")).get();
        Map<String, String> files = new HashMap<>();
        metadata.getSnapshotFiles().forEach(file -> files.put(file.getFileName(), file.getPath().toString()));
        return JsonLines.object("offset", metadata.getLogOffset(), "files", files);
    }

    KvSnapshotLease lease(Request request) {
        long millis = request.has("duration_ms") ? request.number("duration_ms") : LEASE_MILLIS;
        return catalogue.admin().createKvSnapshotLease(request.text("lease"), millis);
    }

    Object acquireLease(Request request) throws Exception {
        var result = lease(request).acquireSnapshots(byBucket(request, "snapshots", "snapshot")).get();
        return listed(result.getUnavailableSnapshots(), "snapshot");
    }

    Void releaseLease(Request request) throws Exception {
        return lease(request).releaseSnapshots(byBucket(request, "snapshots", "snapshot").keySet()).get();
    }

    String registerProducer(Request request) throws Exception {
        var offsets = byBucket(request, "offsets", "offset");
        return catalogue.admin().registerProducerOffsets(request.text("producer"), offsets).get().name();
    }

    Object producerOffsets(Request request) throws Exception {
        var found = catalogue.admin().getProducerOffsets(request.text("producer")).get();
        if (found == null) {
            return null;
        }
        var offsets = found.getTableOffsets().getOrDefault(catalogue.info(request).getTableId(), Map.of());
        return JsonLines.object("offsets", listed(offsets, "offset"), "expires", found.getExpirationTime());
    }

    Object lakeSnapshot(Request request) throws Exception {
        var path = Catalogue.path(request);
        var found = request.has("snapshot")
                ? catalogue.admin().getLakeSnapshot(path, request.number("snapshot"))
                : request.flag("readable")
                        ? catalogue.admin().getReadableLakeSnapshot(path)
                        : catalogue.admin().getLatestLakeSnapshot(path);
        var snapshot = found.get();
        return JsonLines.object(
                "snapshot", snapshot.getSnapshotId(), "offsets", listed(snapshot.getTableBucketsOffset(), "offset"));
    }

    private TableBucket bucket(Request request, Request place) throws Exception {
        Long partition = catalogue.partitionId(Catalogue.path(request), place.text("partition"));
        return new TableBucket(catalogue.info(request).getTableId(), partition, place.integer("bucket"));
    }

    private Map<TableBucket, Long> byBucket(Request request, String list, String field) throws Exception {
        Map<TableBucket, Long> values = new HashMap<>();
        for (Request entry : request.children(list)) {
            values.put(bucket(request, entry), entry.number(field));
        }
        return values;
    }

    private static List<?> listed(Map<TableBucket, Long> values, String field) {
        return values.keySet().stream()
                .sorted(Comparator.comparing(TableBucket::getPartitionId, Comparator.nullsFirst(Long::compare))
                        .thenComparing(TableBucket::getBucket))
                .map(bucket -> JsonLines.object("bucket", bucket.getBucket(), field, values.get(bucket)))
                .toList();
    }

    private static Long orNull(OptionalLong value) {
        return value.isPresent() ? value.getAsLong() : null;
    }
}
