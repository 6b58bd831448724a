from c2dropout.functional import *
