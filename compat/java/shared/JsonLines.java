import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonParser;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.StringJoiner;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import org.apache.fluss.exception.ApiException;
import org.apache.fluss.rpc.protocol.Errors;

/** The request loop of the driver protocol, which compat/README.md describes. */
final class JsonLines {
    interface Handler {
        Object answer(String op, Request request) throws Exception;
    }

    private static final Gson GSON = new GsonBuilder().serializeNulls().disableHtmlEscaping().create();

    private JsonLines() {}

    /** Requests run on another thread, so that the end of input is seen even while one hangs. */
    static void serve(Handler handler) throws IOException {
        var replies = new PrintStream(new FileOutputStream(FileDescriptor.out), true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        Executor worker = Executors.newSingleThreadExecutor();
        requests.lines().forEach(line -> worker.execute(() -> replies.println(reply(handler, line))));
        Runtime.getRuntime().halt(0);
    }

    /** An ordered object from alternating names and values, which may be null. */
    static Map<String, Object> object(Object... namesAndValues) {
        Map<String, Object> object = new LinkedHashMap<>();
        for (int i = 0; i < namesAndValues.length; i += 2) {
            object.put((String) namesAndValues[i], namesAndValues[i + 1]);
        }
        return object;
    }

    private static String reply(Handler handler, String line) {
        try {
            var request = new Request(JsonParser.parseString(line).getAsJsonObject());
            return GSON.toJson(object("ok", handler.answer(request.text("op"), request)));
        } catch (Throwable failure) {
            Integer code = null;
            var message = new StringJoiner(": ");
            for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
                if (code == null && cause instanceof ApiException) {
                    code = Errors.forException(cause).code();
                }
                message.add(cause.toString());
            }
            if (code == null) {
                failure.printStackTrace();
            }
            return GSON.toJson(object("error", object("code", code, "message", message.toString())));
        }
    }
}
