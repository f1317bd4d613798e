import java.io.ByteArrayOutputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.stream.LongStream;
import org.apache.flink.table.functions.ScalarFunction;
import org.roaringbitmap.RoaringBitmap;
import org.roaringbitmap.longlong.Roaring64Bitmap;

/** SQL functions for Roaring bitmaps as Fluss writes them. Numbers are given as `first step count`, with commas between. */
public final class Bitmaps {
    private static LongStream numbers(String series) {
        return Arrays.stream(series.split(",")).flatMapToLong(one -> {
            long[] parts = Arrays.stream(one.split(" ")).mapToLong(Long::parseLong).toArray();
            return LongStream.range(0, parts[2]).map(place -> parts[0] + place * parts[1]);
        });
    }

    /** `bitmap(bits, numbers)` */
    public static final class Make extends ScalarFunction {
        public byte[] eval(Integer bits, String series) throws IOException {
            var bytes = new ByteArrayOutputStream();
            if (bits == 32) {
                var bitmap = RoaringBitmap.bitmapOf(numbers(series).mapToInt(number -> (int) number).toArray());
                bitmap.runOptimize();
                bitmap.serialize(new DataOutputStream(bytes));
            } else {
                var bitmap = Roaring64Bitmap.bitmapOf(numbers(series).toArray());
                bitmap.runOptimize();
                bitmap.serialize(new DataOutputStream(bytes));
            }
            return bytes.toByteArray();
        }
    }

    /** `has_exactly(bits, bitmap, numbers)` */
    public static final class HasExactly extends ScalarFunction {
        public boolean eval(Integer bits, byte[] bytes, String series) throws IOException {
            if (bits == 32) {
                var bitmap = new RoaringBitmap();
                bitmap.deserialize(ByteBuffer.wrap(bytes));
                return bitmap.equals(RoaringBitmap.bitmapOf(numbers(series).mapToInt(number -> (int) number).toArray()));
            }
            var bitmap = new Roaring64Bitmap();
            bitmap.deserialize(ByteBuffer.wrap(bytes));
            boolean hasAll = numbers(series).allMatch(bitmap::contains);
            // It must still take more.
            bitmap.addLong(Long.MAX_VALUE);
            return hasAll && bitmap.getLongCardinality() == numbers(series).distinct().count() + 1;
        }
    }
}
