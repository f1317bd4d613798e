import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** A JSON object's fields. An absent one reads as null, false or empty, but a number must be present. */
record Request(JsonObject json) {
    boolean has(String name) {
        return json.has(name) && !json.get(name).isJsonNull();
    }

    String text(String name) {
        return has(name) ? json.get(name).getAsString() : null;
    }

    boolean flag(String name) {
        return has(name) && json.get(name).getAsBoolean();
    }

    int integer(String name) {
        return json.get(name).getAsInt();
    }

    long number(String name) {
        return json.get(name).getAsLong();
    }

    Request child(String name) {
        return new Request(json.getAsJsonObject(name));
    }

    List<Request> children(String name) {
        return items(name).stream().map(item -> new Request(item.getAsJsonObject())).toList();
    }

    List<String> texts(String name) {
        return items(name).stream().map(JsonElement::getAsString).toList();
    }

    List<Integer> integers(String name) {
        return items(name).stream().map(JsonElement::getAsInt).toList();
    }

    Map<String, String> textMap(String name) {
        Map<String, String> map = new LinkedHashMap<>();
        if (has(name)) {
            json.getAsJsonObject(name).asMap().forEach((key, value) -> map.put(key, value.getAsString()));
        }
        return map;
    }

    private List<JsonElement> items(String name) {
        return has(name) ? json.getAsJsonArray(name).asList() : List.of();
    }
}
