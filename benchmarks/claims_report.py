def show(f):
    pass
