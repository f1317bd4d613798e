import java.io.IOException;
import java.math.BigDecimal;
import java.time.temporal.Temporal;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.core.execution.JobClient;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.minicluster.MiniClusterJobClient;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.table.functions.ScalarFunction;
import org.apache.flink.types.Row;

/** Runs Flink SQL in this JVM, with a Fluss catalog. compat/java/README.md lists the operations. */
public final class FlinkDriver {
    private static final Map<String, String> LOCAL = Map.of(
            "parallelism.default", "1",
            "restart-strategy.type", "none",
            "jobmanager.bind-host", "127.0.0.1",
            "jobmanager.rpc.address", "127.0.0.1",
            "taskmanager.bind-host", "127.0.0.1",
            "taskmanager.host", "127.0.0.1",
            "rest.bind-address", "127.0.0.1",
            "rest.address", "127.0.0.1",
            "security.delegation.tokens.enabled", "false");

    /** `fail_once(tag)` is true, except that the first call with each tag that is not null fails the task. */
    public static final class FailOnce extends ScalarFunction {
        private static final Set<String> FIRED = ConcurrentHashMap.newKeySet();

        public boolean eval(String tag) {
            if (tag != null && FIRED.add(tag)) {
                throw new IllegalStateException("planned failure " + tag);
            }
            return true;
        }
    }

    private record Job(TableResult result, Queue<Object> rows, CompletableFuture<Void> end) {}

    private final Map<Integer, Job> jobs = new HashMap<>();
    private int lastJob;
    private String createCatalog;

    public static void main(String[] args) throws IOException {
        JsonLines.serve(new FlinkDriver()::answer);
    }

    private Object answer(String op, Request request) throws Exception {
        return switch (op) {
            case "connect" -> connect(request);
            case "run" -> run(request);
            case "start" -> start(request);
            case "poll" -> poll(jobs.get(request.integer("job")));
            case "checkpoint" -> checkpoint(jobs.get(request.integer("job")));
            case "failures" -> FailOnce.FIRED;
            case "cancel_all" -> cancelAll();
            default -> throw new UnsupportedOperationException("unknown op " + op);
        };
    }

    private Void connect(Request request) {
        var options = new StringBuilder("'type' = 'fluss', 'bootstrap.servers' = '" + request.text("bootstrap") + "'");
        request.textMap("settings").forEach((key, value) -> options.append(", '%s' = '%s'".formatted(key, value)));
        createCatalog = "CREATE CATALOG fluss WITH (" + options + ")";
        return null;
    }

    private List<Object> run(Request request) throws Exception {
        TableEnvironment environment = environment(request);
        try {
            List<Object> rows = new ArrayList<>();
            environment.executeSql(request.text("sql")).collect().forEachRemaining(row -> rows.add(spell(row)));
            return rows;
        } finally {
            environment.getCatalog("fluss").orElseThrow().close();
        }
    }

    private int start(Request request) {
        TableEnvironment environment = environment(request);
        TableResult result = environment.executeSql(request.text("sql"));
        var job = new Job(result, new ConcurrentLinkedQueue<>(), new CompletableFuture<>());
        new Thread(() -> {
            try {
                job.result().collect().forEachRemaining(row -> job.rows().add(spell(row)));
                job.end().complete(null);
            } catch (Throwable failure) {
                job.end().completeExceptionally(failure);
            } finally {
                environment.getCatalog("fluss").orElseThrow().close();
            }
        }).start();
        jobs.put(++lastJob, job);
        return lastJob;
    }

    private static List<Object> poll(Job job) {
        // Throws if the job has failed.
        job.end().getNow(null);
        List<Object> rows = new ArrayList<>();
        while (!job.rows().isEmpty()) {
            rows.add(job.rows().remove());
        }
        return rows;
    }

    /** A job's client offers only savepoints, so this asks the embedded cluster behind it. */
    private static String checkpoint(Job job) throws Exception {
        JobClient client = job.result().getJobClient().orElseThrow();
        var cluster = MiniClusterJobClient.class.getDeclaredField("miniCluster");
        cluster.setAccessible(true);
        return ((MiniCluster) cluster.get(client)).triggerCheckpoint(client.getJobID()).get();
    }

    private Void cancelAll() {
        for (Job job : jobs.values()) {
            if (!job.end().isDone()) {
                job.result().getJobClient().orElseThrow().cancel();
            }
            job.end().exceptionally(cancellation -> null).join();
        }
        jobs.clear();
        return null;
    }

    private TableEnvironment environment(Request request) {
        var settings = Configuration.fromMap(LOCAL);
        settings.setString("execution.runtime-mode", request.flag("batch") ? "batch" : "streaming");
        request.textMap("settings").forEach(settings::setString);
        var environment = TableEnvironment.create(
                EnvironmentSettings.newInstance().withConfiguration(settings).build());
        environment.createTemporarySystemFunction("fail_once", FailOnce.class);
        environment.createTemporarySystemFunction("bitmap", Bitmaps.Make.class);
        environment.createTemporarySystemFunction("has_exactly", Bitmaps.HasExactly.class);
        environment.executeSql(createCatalog);
        environment.useCatalog("fluss");
        request.textMap("before").values().forEach(environment::executeSql);
        return environment;
    }

    /** The kind of change, then the fields. */
    private static List<Object> spell(Row row) {
        List<Object> spelled = fields(row);
        spelled.add(0, row.getKind().shortString());
        return spelled;
    }

    private static List<Object> fields(Row row) {
        List<Object> fields = new ArrayList<>();
        for (int i = 0; i < row.getArity(); i++) {
            fields.add(plain(row.getField(i)));
        }
        return fields;
    }

    private static Object plain(Object value) {
        if (value instanceof Row row) {
            return fields(row);
        }
        if (value instanceof Object[] items) {
            return Arrays.stream(items).map(FlinkDriver::plain).toList();
        }
        return value instanceof BigDecimal || value instanceof Temporal ? value.toString() : value;
    }
}
