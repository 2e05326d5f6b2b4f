import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.StringJoiner;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/**
 * Works on a topic with Kafka's own client: {@code Records BROKER ACTION TOPIC [ARGUMENT]...}.
 *
 * <p>A record is a line of fields with tabs between them: its key, its value, and a name and a value for each header. Each
 * byte is one character, and {@code null} stands for null. A line that is read has the record's partition first.
 */
public final class Records {
    private Records() {}

    public static void main(String[] arguments) throws Exception {
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", arguments[0]));
        String topic = arguments[2];
        switch (arguments[1]) {
            case "create" -> create(settings, Arrays.copyOfRange(arguments, 2, arguments.length));
            case "write" -> write(settings, topic);
            case "read" -> read(settings, topic);
            case "make-anew" -> {
                try (Admin admin = Admin.create(settings)) {
                    admin.deleteTopics(List.of(topic)).all().get();
                }
                create(settings, new String[] {topic + ":1"});
            }
            case "delete-before" -> {
                try (Admin admin = Admin.create(settings)) {
                    RecordsToDelete before = RecordsToDelete.beforeOffset(Long.parseLong(arguments[3]));
                    admin.deleteRecords(Map.of(new TopicPartition(topic, 0), before)).all().get();
                }
            }
            default -> throw new IllegalArgumentException(arguments[1]);
        }
    }

    /** Creates topics, each given as NAME:PARTITIONS. */
    private static void create(Map<String, Object> settings, String[] topics) throws Exception {
        try (Admin admin = Admin.create(settings)) {
            var split = Arrays.stream(topics).map(topic -> topic.split(":"));
            admin.createTopics(split.map(it -> new NewTopic(it[0], Integer.parseInt(it[1]), (short) 1)).toList()).all().get();
        }
    }

    /** Writes the lines of stdin in transactions. The line "abort" ends one, and so does the end of the input. */
    private static void write(Map<String, Object> settings, String topic) throws Exception {
        settings.putAll(Map.of("transactional.id", "test." + topic, "compression.type", "zstd"));
        var lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.ISO_8859_1));
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            producer.initTransactions();
            producer.beginTransaction();
            for (String line = lines.readLine(); line != null; line = lines.readLine()) {
                if (line.equals("abort")) {
                    producer.flush();
                    producer.abortTransaction();
                    producer.beginTransaction();
                    continue;
                }
                String[] fields = line.split("\t", -1);
                var record = new ProducerRecord<>(topic, bytes(fields[0]), bytes(fields[1]));
                for (int at = 2; at < fields.length; at += 2) {
                    record.headers().add(fields[at], bytes(fields[at + 1]));
                }
                producer.send(record);
            }
            producer.commitTransaction();
        }
    }

    /** Prints every committed record. */
    private static void read(Map<String, Object> settings, String topic) throws Exception {
        settings.put("isolation.level", "read_committed");
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            List<TopicPartition> partitions = new ArrayList<>();
            consumer.partitionsFor(topic).forEach(it -> partitions.add(new TopicPartition(topic, it.partition())));
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            var ends = consumer.endOffsets(partitions);
            var output = new StringBuilder();
            while (partitions.stream().anyMatch(it -> consumer.position(it) < ends.get(it))) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    var line = new StringJoiner("\t").add("" + record.partition()).add(text(record.key())).add(text(record.value()));
                    record.headers().forEach(header -> line.add(header.key()).add(text(header.value())));
                    output.append(line).append('\n');
                }
            }
            System.out.write(output.toString().getBytes(StandardCharsets.UTF_8));
            System.out.flush();
        }
    }

    private static byte[] bytes(String field) {
        return field.equals("null") ? null : field.getBytes(StandardCharsets.ISO_8859_1);
    }

    private static String text(byte[] bytes) {
        return bytes == null ? "null" : new String(bytes, StandardCharsets.ISO_8859_1);
    }
}
