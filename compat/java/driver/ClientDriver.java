import java.io.IOException;
import org.apache.fluss.client.ConnectionFactory;
import org.apache.fluss.config.Configuration;

/** The driver for fluss-client. compat/README.md has the protocol, and compat/java/README.md the additions. */
public final class ClientDriver {
    private Catalogue catalogue;
    private Rows rows;
    private Recovery recovery;

    public static void main(String[] args) throws IOException {
        JsonLines.serve(new ClientDriver()::answer);
    }

    private Object answer(String op, Request request) throws Exception {
        return switch (op) {
            case "connect" -> connect(request);
            case "create_database" -> catalogue.createDatabase(request);
            case "alter_database" -> catalogue.alterDatabase(request);
            case "drop_database" -> catalogue.dropDatabase(request);
            case "list_databases" -> catalogue.admin().listDatabases().get();
            case "database_summaries" -> catalogue.databaseSummaries();
            case "database_exists" -> catalogue.admin().databaseExists(request.text("name")).get();
            case "database_info" ->
                    JsonLines.object("comment", catalogue.databaseInfo(request).getComment().orElse(null));
            case "database_properties" -> catalogue.databaseInfo(request).getCustomProperties();
            case "create_table" -> catalogue.createTable(request);
            case "drop_table" -> {
                rows.forget(request);
                yield catalogue.admin().dropTable(Catalogue.path(request), request.flag("if_exists")).get();
            }
            case "list_tables" -> catalogue.admin().listTables(request.text("database")).get();
            case "table_exists" -> catalogue.admin().tableExists(Catalogue.path(request)).get();
            case "table_info" -> catalogue.tableInfo(request);
            case "custom_properties" -> catalogue.info(request).getCustomProperties().toMap();
            case "schema" -> catalogue.schema(request);
            case "add_column" -> catalogue.addColumn(request);
            case "alter_options" -> catalogue.alterOptions(request);
            case "alter_table" -> catalogue.alterTable(request);
            case "row_count" -> catalogue.admin().getTableStats(Catalogue.path(request)).get().getRowCount();
            case "create_partition" -> catalogue.createPartition(request);
            case "drop_partition" -> catalogue.dropPartition(request);
            case "list_partitions" -> catalogue.listPartitions(request);
            case "offsets" -> catalogue.offsets(request);
            case "servers" -> catalogue.servers();
            case "health" -> catalogue.health();
            case "list_acls" -> catalogue.listAcls();
            case "cluster_configs" -> catalogue.admin().describeClusterConfigs().get().size();
            case "reopen" -> rows.reopen(request);
            case "write" -> rows.write(request);
            case "lookup" -> rows.lookup(request);
            case "prefix_lookup" -> rows.prefixLookup(request);
            case "limit_scan", "scan" -> rows.scan(request);
            case "subscribe" -> rows.subscribe(request);
            case "poll" -> rows.poll(request);
            case "poll_to" -> rows.pollTo(request);
            case "unsubscribe" -> rows.unsubscribe(request);
            case "latest_snapshots" -> recovery.latestSnapshots(request);
            case "snapshot_metadata" -> recovery.snapshotMetadata(request);
            case "acquire_lease" -> recovery.acquireLease(request);
            case "renew_lease" -> recovery.lease(request).renew().get();
            case "release_lease" -> recovery.releaseLease(request);
            case "drop_lease" -> recovery.lease(request).dropLease().get();
            case "register_producer" -> recovery.registerProducer(request);
            case "producer_offsets" -> recovery.producerOffsets(request);
            case "delete_producer" -> catalogue.admin().deleteProducerOffsets(request.text("producer")).get();
            case "lake_snapshot" -> recovery.lakeSnapshot(request);
            default -> throw new UnsupportedOperationException("unknown op " + op);
        };
    }

    private Void connect(Request request) {
        if (rows != null) {
            var closer = new Thread(rows::close);
            closer.setDaemon(true);
            closer.start();
        }
        catalogue = null;
        rows = null;
        recovery = null;

        var settings = new Configuration();
        settings.setString("bootstrap.servers", request.text("bootstrap"));
        if (request.has("idempotence")) {
            settings.setString("client.writer.enable-idempotence", request.text("idempotence"));
        }
        if (request.has("user")) {
            settings.setString("client.security.protocol", "SASL");
            settings.setString("client.security.sasl.mechanism", "PLAIN");
            settings.setString("client.security.sasl.username", request.text("user"));
            settings.setString("client.security.sasl.password", request.text("password"));
        }
        request.textMap("settings").forEach(settings::setString);

        var connection = ConnectionFactory.createConnection(settings);
        catalogue = new Catalogue(connection.getAdmin());
        rows = new Rows(connection, catalogue);
        recovery = new Recovery(catalogue);
        return null;
    }
}
