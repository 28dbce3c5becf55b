"""The code with which a script keeps its own record."""

NOTE = """
    def note(**fields):
        with open(RECORD, "a") as record:
            record.write(json.dumps(fields) + "\\n")
    """
LEAVES = '''
    def leaves(value, path=""):
        """For the record: each number as it is, and a digest of everything else."""
        if isinstance(value, (list, tuple)) and not (len(value) > 8 and isinstance(value[0], int)):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            keys = sorted(value, key=str)
            return {k: v for key in keys for k, v in leaves(value[key], f"{path}/{key}").items()}
        if isinstance(value, (int, float)):
            return {path: value}
        return {path: digest(value.tolist() if hasattr(value, "tolist") else value)}
    '''
DIGEST = """
    def digest(value):
        return hashlib.sha1(repr(value).encode()).hexdigest()[:12]
    """
PIN_NOISE = """
    def pin_noise(key):
        torch.manual_seed(key)
        np.random.seed(key)
        random.seed(key)
    """
