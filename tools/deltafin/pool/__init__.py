"""Several machines as one: a head that keeps the spine and the sequences, and workers that hold experts.

    greeting  the two prove that they have the same key, and agree on keys for the connection
    messages  what they say, at first on the greeting's connection
    link      and then through gloo, which runs in a child process on each side
    head      deals each layer's experts to the machines, as `dealing` chooses, and has a `peer` for each worker
    worker    listens, and hands each head to its `service`, which runs the experts

The constants here are the time limits that these modules share.
"""

SILENCE_S = 20.0  # a link that carries nothing for so long is lost; the head tells its workers this figure
CONNECT_S = 5.0  # for a connection to the listening port
GREETING_S = 10.0  # for each later step up to a working link
START_S = 15.0  # how long a head that is starting tries to reach a worker that it needs
RETRY_S = 1.0  # between two attempts to reach a worker
