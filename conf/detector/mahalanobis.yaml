name: mahalanobis
