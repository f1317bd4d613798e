import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.fluss.client.admin.Admin;
import org.apache.fluss.client.admin.OffsetSpec;
import org.apache.fluss.metadata.AggFunction;
import org.apache.fluss.metadata.AggFunctionType;
import org.apache.fluss.metadata.AggFunctions;
import org.apache.fluss.metadata.DatabaseChange;
import org.apache.fluss.metadata.DatabaseDescriptor;
import org.apache.fluss.metadata.PartitionInfo;
import org.apache.fluss.metadata.PartitionSpec;
import org.apache.fluss.metadata.Schema;
import org.apache.fluss.metadata.TableChange;
import org.apache.fluss.metadata.TableDescriptor;
import org.apache.fluss.metadata.TableInfo;
import org.apache.fluss.metadata.TablePath;
import org.apache.fluss.security.acl.AclBindingFilter;

/** Databases, tables, partitions and the cluster. */
record Catalogue(Admin admin) {
    static TablePath path(Request request) {
        String[] parts = request.text("table").split("\\.", 2);
        return TablePath.of(parts[0], parts[1]);
    }

    TableInfo info(Request request) throws Exception {
        return admin.getTableInfo(path(request)).get();
    }

    /** Null for a null name. */
    Long partitionId(TablePath table, String name) throws Exception {
        if (name == null) {
            return null;
        }
        return admin.listPartitionInfos(table, true).get().stream()
                .filter(partition -> partition.getPartitionName().equals(name))
                .findAny()
                .orElseThrow(() -> new IllegalArgumentException("no partition " + name + " is listed"))
                .getPartitionId();
    }

    Void createDatabase(Request request) throws Exception {
        var descriptor = DatabaseDescriptor.builder()
                .comment(request.text("comment"))
                .customProperties(request.textMap("custom"))
                .build();
        return admin.createDatabase(request.text("name"), descriptor, request.flag("if_not_exists")).get();
    }

    Void alterDatabase(Request request) throws Exception {
        List<DatabaseChange> changes = new ArrayList<>();
        request.textMap("custom").forEach((key, value) -> changes.add(DatabaseChange.set(key, value)));
        request.texts("reset").forEach(key -> changes.add(DatabaseChange.reset(key)));
        if (request.has("comment")) {
            changes.add(DatabaseChange.updateComment(request.text("comment")));
        }
        return admin.alterDatabase(request.text("name"), changes, request.flag("if_exists")).get();
    }

    Void dropDatabase(Request request) throws Exception {
        return admin.dropDatabase(request.text("name"), request.flag("if_exists"), request.flag("cascade")).get();
    }

    DatabaseDescriptor databaseInfo(Request request) throws Exception {
        return admin.getDatabaseInfo(request.text("name")).get().getDatabaseDescriptor();
    }

    Map<String, Integer> databaseSummaries() throws Exception {
        Map<String, Integer> tableCounts = new HashMap<>();
        for (var summary : admin.listDatabaseSummaries().get()) {
            tableCounts.put(summary.getDatabaseName(), summary.getTableCount());
        }
        return tableCounts;
    }

    Void createTable(Request request) throws Exception {
        Schema.Builder schema = Schema.newBuilder();
        for (Request column : request.children("columns")) {
            var type = Values.type(column.child("data_type"));
            if (column.has("agg")) {
                schema.column(column.text("name"), type, aggregate(column));
            } else {
                schema.column(column.text("name"), type);
            }
        }
        if (!request.texts("key").isEmpty()) {
            schema.primaryKey(request.texts("key"));
        }
        if (request.has("auto_increment")) {
            schema.enableAutoIncrement(request.text("auto_increment"));
        }
        var table = TableDescriptor.builder()
                .schema(schema.build())
                .partitionedBy(request.texts("partition_by"))
                .properties(request.textMap("options"))
                .customProperties(request.textMap("custom"))
                .comment(request.text("comment"));
        if (request.has("buckets") || !request.texts("bucket_key").isEmpty()) {
            Integer buckets = request.has("buckets") ? request.integer("buckets") : null;
            table.distributedBy(buckets, request.texts("bucket_key"));
        }
        return admin.createTable(path(request), table.build(), request.flag("if_not_exists")).get();
    }

    Object tableInfo(Request request) throws Exception {
        TableInfo info = info(request);
        return JsonLines.object(
                "columns", info.getRowType().getFieldNames(),
                "key", info.getPrimaryKeys(),
                "partition_by", info.getPartitionKeys(),
                "bucket_key", info.getBucketKeys(),
                "buckets", info.getNumBuckets(),
                "options", info.getProperties().toMap(),
                "comment", info.getComment().orElse(null),
                "schema_id", info.getSchemaId());
    }

    Object schema(Request request) throws Exception {
        var found = request.has("schema_id")
                ? admin.getTableSchema(path(request), request.integer("schema_id"))
                : admin.getTableSchema(path(request));
        Schema schema = found.get().getSchema();
        List<Object> columns = new ArrayList<>();
        for (Schema.Column column : schema.getColumns()) {
            columns.add(JsonLines.object(
                    "name", column.getName(),
                    "id", column.getColumnId(),
                    "type", column.getDataType().asSerializableString(),
                    "comment", column.getComment().orElse(null),
                    "agg", column.getAggFunction().map(function -> function.getType().toString()).orElse(null)));
        }
        return JsonLines.object(
                "schema_id", found.get().getSchemaId(),
                "columns", columns,
                "auto_increment", schema.getAutoIncrementColumnNames(),
                "highest_field_id", schema.getHighestFieldId());
    }

    Void addColumn(Request request) throws Exception {
        Request column = request.child("column");
        var change = TableChange.addColumn(
                column.text("name"),
                Values.type(column.child("data_type")),
                column.text("comment"),
                TableChange.ColumnPosition.last(),
                column.has("agg") ? aggregate(column) : null);
        return alter(request, List.of(change));
    }

    Void alterOptions(Request request) throws Exception {
        List<TableChange> changes = new ArrayList<>();
        request.textMap("options").forEach((key, value) -> changes.add(TableChange.set(key, value)));
        request.texts("reset").forEach(key -> changes.add(TableChange.reset(key)));
        return alter(request, changes);
    }

    Void alterTable(Request request) throws Exception {
        List<TableChange> changes = new ArrayList<>();
        request.texts("drop").forEach(column -> changes.add(TableChange.dropColumn(column)));
        request.textMap("rename").forEach((from, to) -> changes.add(TableChange.renameColumn(from, to)));
        if (request.has("buckets")) {
            changes.add(TableChange.modifyBucketCount(request.integer("buckets")));
        }
        return alter(request, changes);
    }

    Void createPartition(Request request) throws Exception {
        return admin.createPartition(path(request), spec(request), request.flag("if_not_exists")).get();
    }

    Void dropPartition(Request request) throws Exception {
        return admin.dropPartition(path(request), spec(request), request.flag("if_exists")).get();
    }

    List<String> listPartitions(Request request) throws Exception {
        var found = request.has("spec")
                ? admin.listPartitionInfos(path(request), spec(request))
                : admin.listPartitionInfos(path(request));
        return found.get().stream().map(PartitionInfo::getPartitionName).toList();
    }

    List<Long> offsets(Request request) throws Exception {
        OffsetSpec at = switch (request.text("at")) {
            case "earliest" -> new OffsetSpec.EarliestSpec();
            case "latest" -> new OffsetSpec.LatestSpec();
            default -> new OffsetSpec.TimestampSpec(request.number("at"));
        };
        List<Integer> buckets = request.integers("buckets");
        var found = request.has("partition")
                ? admin.listOffsets(path(request), request.text("partition"), buckets, at)
                : admin.listOffsets(path(request), buckets, at);
        return buckets.stream().map(found.all().get()::get).toList();
    }

    Object servers() throws Exception {
        return admin.getServerNodes().get().stream()
                .map(node -> JsonLines.object(
                        "role", node.serverType().name(), "id", node.id(), "address", node.host() + ":" + node.port()))
                .toList();
    }

    Object health() throws Exception {
        var health = admin.getClusterHealth().get();
        return JsonLines.object(
                "status", health.getStatus().name(),
                "num_replicas", health.getNumReplicas(),
                "in_sync_replicas", health.getInSyncReplicas(),
                "num_leader_replicas", health.getNumLeaderReplicas(),
                "active_leader_replicas", health.getActiveLeaderReplicas());
    }

    List<String> listAcls() throws Exception {
        return admin.listAcls(AclBindingFilter.ANY).get().stream().map(Object::toString).toList();
    }

    private Void alter(Request request, List<TableChange> changes) throws Exception {
        return admin.alterTable(path(request), changes, request.flag("if_exists")).get();
    }

    private static AggFunction aggregate(Request column) {
        return AggFunctions.of(AggFunctionType.fromString(column.text("agg")), column.textMap("agg_parameters"));
    }

    private static PartitionSpec spec(Request request) {
        return new PartitionSpec(request.textMap("spec"));
    }
}
