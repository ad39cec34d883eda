"""The shipped suites. They use the public interface only, as a user's tests would."""
