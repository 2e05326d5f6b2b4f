import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.regex.Pattern;

/** Both ends of a request, with the standard library. Usage: java Orders.java URL TOKEN_FILE */
public final class Orders {
    private final HttpClient http = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
    private final String url;
    private final String token;

    private Orders(String url, String token) {
        this.url = url;
        this.token = token;
    }

    private HttpResponse<String> ask(String method, String route, String body)
            throws IOException, InterruptedException {
        HttpRequest request = HttpRequest.newBuilder(URI.create(url + route))
                .header("Authorization", "Bearer " + token)
                .method(method, BodyPublishers.ofString(body))
                .build();
        HttpResponse<String> response = http.send(request, BodyHandlers.ofString());
        if (response.statusCode() >= 400) {
            throw new IOException(response.body());
        }
        return response;
    }

    public static void main(String[] args) throws IOException, InterruptedException {
        Orders api = new Orders(args[0], Files.readString(Path.of(args[1])).strip());

        // The caller. It could save this URL, exit, and poll next week.
        String pollUrl = api.ask("POST", "/v1/call/orders?priority=high", "twelve crates")
                .headers().firstValue("Location").orElseThrow();

        // The server. A real one would read the list with a JSON library.
        String orders = api.ask("POST", "/v1/queues/orders/receive?timeout=30s", "").body();
        String lease = Pattern.compile("\"lease\":\"([^\"]+)\"").matcher(orders)
                .results().findFirst().orElseThrow().group(1);
        String order = api.ask("GET", "/v1/leases/" + lease + "/body", "").body();
        api.ask("POST", "/v1/leases/" + lease + "/reply", order + " are on their way");

        // The caller again.
        System.out.println(api.ask("GET", pollUrl + "?timeout=30s", "").body());
    }
}
