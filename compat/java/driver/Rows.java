import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;
import org.apache.fluss.client.Connection;
import org.apache.fluss.client.lookup.Lookup;
import org.apache.fluss.client.lookup.LookupResult;
import org.apache.fluss.client.lookup.Lookuper;
import org.apache.fluss.client.table.Table;
import org.apache.fluss.client.table.scanner.Scan;
import org.apache.fluss.client.table.scanner.ScanRecord;
import org.apache.fluss.client.table.scanner.batch.BatchScanner;
import org.apache.fluss.client.table.scanner.log.LogScanner;
import org.apache.fluss.client.table.scanner.log.ScanRecords;
import org.apache.fluss.client.table.writer.AppendWriter;
import org.apache.fluss.client.table.writer.TableWriter;
import org.apache.fluss.client.table.writer.Upsert;
import org.apache.fluss.client.table.writer.UpsertWriter;
import org.apache.fluss.metadata.TableBucket;
import org.apache.fluss.metadata.TableInfo;
import org.apache.fluss.metadata.TablePath;
import org.apache.fluss.rpc.protocol.MergeMode;
import org.apache.fluss.types.RowType;

/** Writes, lookups and scans, through table handles that are kept. */
final class Rows {
    private record WriterKind(boolean append, List<String> columns, boolean overwrite) {}

    private record LookuperKind(List<String> prefix, boolean insert) {}

    private record Handle(Table table, Map<WriterKind, TableWriter> writers, Map<LookuperKind, Lookuper> lookupers) {
        TableInfo info() {
            return table.getTableInfo();
        }
    }

    private record Subscription(LogScanner scanner, RowType type, Map<Long, String> partitionNames) {}

    private final Connection connection;
    private final Catalogue catalogue;
    private final Map<TablePath, Handle> handles = new HashMap<>();
    private final Map<Integer, Subscription> subscriptions = new HashMap<>();
    private int lastSubscription;

    Rows(Connection connection, Catalogue catalogue) {
        this.connection = connection;
        this.catalogue = catalogue;
    }

    void close() {
        try (connection) {
            for (Subscription subscription : subscriptions.values()) {
                subscription.scanner().close();
            }
        } catch (Exception failure) {
            failure.printStackTrace();
        }
    }

    void forget(Request request) {
        handles.remove(Catalogue.path(request));
    }

    Void reopen(Request request) {
        forget(request);
        open(request);
        return null;
    }

    Void write(Request request) throws Exception {
        Handle handle = open(request);
        RowType type = handle.info().getRowType();
        List<CompletableFuture<?>> results = new ArrayList<>();
        TableWriter writer = null;
        try {
            for (Request write : request.children("writes")) {
                String verb = write.json().keySet().iterator().next();
                var row = Values.parseRow(type, write.child(verb).json());
                var kind = new WriterKind(verb.equals("append"), request.texts("columns"), request.flag("overwrite"));
                writer = handle.writers().computeIfAbsent(kind, absent -> newWriter(handle.table(), kind));
                results.add(switch (verb) {
                    case "append" -> ((AppendWriter) writer).append(row);
                    case "upsert" -> ((UpsertWriter) writer).upsert(row);
                    case "delete" -> ((UpsertWriter) writer).delete(row);
                    default -> throw new IllegalArgumentException("unknown write " + verb);
                });
            }
        } finally {
            // Rows taken before a refused one must not linger into the next request.
            if (writer != null) {
                writer.flush();
            }
        }
        for (CompletableFuture<?> result : results) {
            result.get();
        }
        return null;
    }

    List<Object> lookup(Request request) throws Exception {
        Handle handle = open(request);
        RowType type = handle.info().getRowType();
        RowType keyType = type.project(handle.info().getPrimaryKeys());
        Lookuper lookuper = lookuper(handle, new LookuperKind(List.of(), request.flag("insert")));
        List<CompletableFuture<LookupResult>> results = request.children("keys").stream()
                .map(key -> lookuper.lookup(Values.parseRow(keyType, key.json())))
                .toList();
        List<Object> rows = new ArrayList<>();
        for (var result : results) {
            rows.add(Values.spellRow(type, result.get().getSingletonRow()));
        }
        return rows;
    }

    List<?> prefixLookup(Request request) throws Exception {
        Handle handle = open(request);
        RowType type = handle.info().getRowType();
        var prefix = request.child("prefix").json();
        List<String> columns = List.copyOf(prefix.keySet());
        LookupResult found = lookuper(handle, new LookuperKind(columns, false))
                .lookup(Values.parseRow(type.project(columns), prefix))
                .get();
        return found.getRowList().stream().map(row -> Values.spellRow(type, row)).toList();
    }

    List<Object> scan(Request request) throws Exception {
        Handle handle = open(request);
        RowType type = projectedType(handle, request);
        List<Object> rows = new ArrayList<>();
        try (BatchScanner scanner = newBatchScanner(handle, request)) {
            while (true) {
                try (var batch = scanner.pollBatch(Duration.ofSeconds(1))) {
                    if (batch == null) {
                        return rows;
                    }
                    batch.forEachRemaining(row -> rows.add(Values.spellRow(type, row)));
                }
            }
        }
    }

    int subscribe(Request request) throws Exception {
        Handle handle = open(request);
        LogScanner scanner = newScan(handle, request).createLogScanner();
        Map<Long, String> names = new HashMap<>();
        for (Request start : request.children("from")) {
            Long partition = catalogue.partitionId(Catalogue.path(request), start.text("partition"));
            if (partition == null) {
                scanner.subscribe(start.integer("bucket"), start.number("offset"));
            } else {
                names.put(partition, start.text("partition"));
                scanner.subscribe(partition, start.integer("bucket"), start.number("offset"));
            }
        }
        subscriptions.put(++lastSubscription, new Subscription(scanner, projectedType(handle, request), names));
        return lastSubscription;
    }

    List<Object> poll(Request request) {
        Subscription subscription = subscriptions.get(request.integer("scanner"));
        return spell(subscription, subscription.scanner().poll(Duration.ofMillis(request.number("timeout_ms"))));
    }

    /** For a scanner of one bucket. Unlike a count of changes, this sees past batches that changed nothing. */
    List<Object> pollTo(Request request) {
        Subscription subscription = subscriptions.get(request.integer("scanner"));
        List<Object> changes = new ArrayList<>();
        long reached = 0;
        while (reached < request.number("offset")) {
            ScanRecords polled = subscription.scanner().poll(Duration.ofMillis(100));
            changes.addAll(spell(subscription, polled));
            for (TableBucket bucket : polled.buckets()) {
                reached = Objects.requireNonNullElse(polled.consumedUpToOffset(bucket), reached);
            }
        }
        return changes;
    }

    private static List<Object> spell(Subscription subscription, ScanRecords polled) {
        List<Object> changes = new ArrayList<>();
        for (TableBucket bucket : polled.buckets()) {
            for (ScanRecord change : polled.records(bucket)) {
                changes.add(JsonLines.object(
                        "partition", subscription.partitionNames().get(bucket.getPartitionId()),
                        "bucket", bucket.getBucket(),
                        "offset", change.logOffset(),
                        "timestamp", change.timestamp(),
                        "op", change.getChangeType().shortString(),
                        "row", Values.spellRow(subscription.type(), change.getRow())));
            }
        }
        return changes;
    }

    Void unsubscribe(Request request) throws Exception {
        subscriptions.remove(request.integer("scanner")).scanner().close();
        return null;
    }

    private Handle open(Request request) {
        return handles.computeIfAbsent(
                Catalogue.path(request),
                path -> new Handle(connection.getTable(path), new HashMap<>(), new HashMap<>()));
    }

    private BatchScanner newBatchScanner(Handle handle, Request request) throws Exception {
        Scan scan = newScan(handle, request);
        if (request.has("limit")) {
            scan = scan.limit(request.integer("limit"));
        }
        if (!request.has("bucket")) {
            return scan.createBatchScanner();
        }
        Long partition = catalogue.partitionId(Catalogue.path(request), request.text("partition"));
        var bucket = new TableBucket(handle.info().getTableId(), partition, request.integer("bucket"));
        return request.has("snapshot")
                ? scan.createBatchScanner(bucket, request.number("snapshot"))
                : scan.createBatchScanner(bucket);
    }

    private static TableWriter newWriter(Table table, WriterKind kind) {
        if (kind.append()) {
            return table.newAppend().createWriter();
        }
        Upsert upsert = table.newUpsert();
        if (!kind.columns().isEmpty()) {
            upsert = upsert.partialUpdate(kind.columns().toArray(String[]::new));
        }
        return (kind.overwrite() ? upsert.mergeMode(MergeMode.OVERWRITE) : upsert).createWriter();
    }

    private static Lookuper lookuper(Handle handle, LookuperKind kind) {
        return handle.lookupers().computeIfAbsent(kind, absent -> {
            Lookup lookup = handle.table().newLookup();
            if (!kind.prefix().isEmpty()) {
                lookup = lookup.lookupBy(kind.prefix());
            }
            return (kind.insert() ? lookup.enableInsertIfNotExists() : lookup).createLookuper();
        });
    }

    private static Scan newScan(Handle handle, Request request) {
        Scan scan = handle.table().newScan();
        return request.has("columns") ? scan.project(request.texts("columns")) : scan;
    }

    private static RowType projectedType(Handle handle, Request request) {
        RowType type = handle.info().getRowType();
        return request.has("columns") ? type.project(request.texts("columns")) : type;
    }
}
