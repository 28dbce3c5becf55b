"""What runs as any Python of the job starts. A host gets two of these files under other names too."""
