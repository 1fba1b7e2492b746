"""S3 and servers that speak it: the connector reads, and boto3 does the rest."""
